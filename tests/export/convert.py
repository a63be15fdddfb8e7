"""Runs llama.cpp's own converter on folders: `python convert.py SOURCE FOLDER...` writes FOLDER.gguf.

A program of its own, because the converter brings its own version of the gguf package.
"""

import runpy
import sys
from pathlib import Path

source, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]


def accept_the_tiny_tokenizer():
    """The converter knows real tokenizers by a hash, and llama.cpp wants at least one merge."""
    from conversion.base import TextModel
    from conversion.gemma import Gemma4Model
    from conversion.phi import Phi3MiniModel

    def set_vocab(self):
        byte_level(self)
        self.gguf_writer.add_token_merges(["Ā ā"])

    byte_level = TextModel._set_vocab_gpt2
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    TextModel._set_vocab_gpt2 = TextModel._set_vocab_sentencepiece = set_vocab
    Phi3MiniModel.set_vocab = Gemma4Model.set_vocab = set_vocab


def fuse_only_where_the_name_says(folder):
    """Older builds can't load the fused weights of a dense Qwen3.5."""
    from conversion.qwen import Qwen3_5TextModel

    fused = vars(Qwen3_5TextModel).get("fused", Qwen3_5TextModel._SHARED_INPUT_MERGES)
    Qwen3_5TextModel.fused, Qwen3_5TextModel._SHARED_INPUT_MERGES = fused, fused if "fused" in folder else ()


accept_the_tiny_tokenizer()
for folder in folders:
    fuse_only_where_the_name_says(folder)
    sys.argv[1:] = [folder, "--outfile", f"{folder}.gguf", "--outtype", "f32", "--model-name", "tiny"]
    sys.argv += ["--no-mtp"] if "qwen3_5" in Path(folder).name else []  # Transformers writes no `mtp.*`.
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
