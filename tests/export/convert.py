"""Runs llama.cpp's own converter on folders: `python convert.py SOURCE FOLDER...` writes FOLDER.gguf.

A program of its own, because the converter brings its own version of the gguf package.
"""

import runpy
import sys

source, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]


def accept_the_tiny_tokenizer():
    """The converter knows real tokenizers by a hash, and llama.cpp wants at least one merge."""
    from conversion.base import TextModel
    from conversion.phi import Phi3MiniModel

    def set_vocab(self):
        byte_level(self)
        self.gguf_writer.add_token_merges(["Ā ā"])

    byte_level = TextModel._set_vocab_gpt2
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    TextModel._set_vocab_gpt2 = TextModel._set_vocab_sentencepiece = Phi3MiniModel.set_vocab = set_vocab


accept_the_tiny_tokenizer()
for folder in folders:
    sys.argv[1:] = [folder, "--outfile", f"{folder}.gguf", "--outtype", "f32", "--model-name", "tiny"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
