"""The options of `load`, `generate`, `chat` and `evaluate`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from litlora.errors import OptionError, require_positive, require_range
from litlora.options.data import DataOptions, check_encoding, check_labels
from litlora.options.run import Accelerator, Precision, Quantize, require_devices


@dataclass(frozen=True)
class ModelOptions:
    """Which model runs, and where."""

    checkpoint_dir: str
    """A run's folder, its `final/` or another adapter's folder, or a plain model by folder or hub id."""
    base_model: str | None = None
    """Where the adapter's base model is, if it has moved since the run. A different model is accepted, with a note."""
    accelerator: Accelerator = "auto"
    """`auto` tries CUDA, then Apple's MPS, then the CPU."""
    devices: int | Literal["auto"] = "auto"
    """The number of devices to split the layers over. `auto` takes as few as hold the model, and -1 takes all."""
    precision: Precision | None = None
    """Default: bfloat16 where it is native; else float16 on a GPU; else float32."""
    quantize: Literal["none", Quantize] | None = None
    """Store the frozen weights of the layers in 4 or 8 bits, or as they are with `none`. Default: as the adapter was
    trained."""
    memory_limit: float | None = None
    """GiB per device for weights, KV cache and activations. Layers that don't fit are offloaded to the CPU, or read
    from disk. Default: the free memory."""
    stream_layers: bool = False
    """Read each layer from disk for every forward pass, even if it would fit. It is slow, and needs the least
    memory."""
    cuda_graphs: bool = True
    """Replay each decoding step as a CUDA graph, if the model is on one GPU. If a graph fails its check, one line says
    so and generation goes on without it."""
    access_token: str | None = field(default=None, repr=False)
    """A Hugging Face token for gated models. Default: `HF_TOKEN` or the stored login."""

    def __post_init__(self) -> None:
        require_devices(self.devices)
        require_positive("memory_limit", self.memory_limit)


@dataclass(frozen=True)
class SamplingOptions:
    """How each token is chosen, and when an answer ends."""

    max_new_tokens: int = 256
    """The most tokens in an answer. A stop token or the end of the model's context also ends it."""
    temperature: float = 0.0
    """0 is greedy decoding. Above 0 tokens are sampled, and higher values give more variety."""
    top_k: int | None = None
    """Sample from only this many of the likeliest tokens."""
    top_p: float = 1.0
    """Nucleus sampling: sample from only the likeliest tokens whose probabilities add up to this."""
    min_p: float = 0.0
    """Sample from only the tokens that have at least this fraction of the likeliest token's probability."""
    repetition_penalty: float = 1.0
    """Above 1, tokens of the prompt and of the answer so far become less likely."""
    seed: int | None = None
    """Seeds the sampling. Default: different each time."""
    stop: str | list[str] | None = None
    """An answer ends before this text, in which `\\n` is a line break. Repeat the flag for several."""

    def __post_init__(self) -> None:
        require_range("max_new_tokens", self.max_new_tokens, 0)
        require_range("temperature", self.temperature, 0)
        require_range("seed", self.seed, 0)
        for name in ("top_k", "repetition_penalty"):
            require_positive(name, getattr(self, name))
        if not (0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise OptionError(
                f"top_p is {self.top_p} and min_p {self.min_p}. Keep both from 0 to 1, and top_p above 0."
            )
        if "" in self.stop_texts:
            raise OptionError("stop is empty, which would end every answer at once. Give it a text or leave it out.")

    def require_temperature(self, given: bool) -> None:
        """Other tools sample by default, so their users expect these options to work alone."""
        narrowed = {"top_k": (self.top_k or 1) > 1, "top_p": self.top_p < 1, "min_p": self.min_p > 0}
        if not given and (name := next((name for name, is_set in narrowed.items() if is_set), None)):
            raise OptionError(f"{name} applies to sampling, but decoding is greedy by default. Add --temperature 0.8.")

    @property
    def stop_texts(self) -> set[str]:
        texts = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return {*texts, *(text.replace("\\n", "\n") for text in texts)}  # A shell passes "\n" on as two characters.


@dataclass(frozen=True)
class ChatOptions(SamplingOptions, ModelOptions):
    """The system prompt, tools, and comparing with the base model."""

    sys_prompt: str | None = None
    """The system message, for conversations that have none. Default: the run's `data.system_prompt`."""
    tools: str | list[dict[str, Any]] | None = None
    """The functions that the model may call: a JSON file of their schemas, or that JSON itself."""
    compare: bool = False
    """Also show the base model's answer, from the same copy of the weights."""

    def __post_init__(self) -> None:
        ModelOptions.__post_init__(self)
        SamplingOptions.__post_init__(self)


@dataclass(frozen=True)
class TerminalChatOptions(ChatOptions):
    """Talk to a model."""

    multiline: bool = False
    """A message runs over several lines, and ends at a line that holds only `/send`."""


@dataclass(frozen=True)
class PromptFileOptions:
    """How `prompt_file` is read."""

    encoding: str | None = None
    """The encoding of a `prompt_file` that has no byte-order mark, such as `cp1252`. Default: UTF-8."""

    def __post_init__(self) -> None:
        check_encoding(self.encoding)


@dataclass(frozen=True)
class GenerateOptions(ChatOptions):
    """Answer a prompt, or a file of them."""

    prompt: str | list[dict[str, Any]] | None = None
    """The user's text. From Python, also a list of messages."""
    messages: str | list[dict[str, Any]] | None = None
    """A conversation to answer: a JSON file of its messages, or that JSON itself."""
    prompt_file: str | None = None
    """A text file with a prompt on each line, or a data file as for training. Its rows need no final answer."""
    data: PromptFileOptions = field(default_factory=PromptFileOptions)
    limit: int | None = None
    """Read only this many prompts of `prompt_file`."""
    num_samples: int = 1
    """Answers to each prompt."""
    batch_size: int | None = None
    """Answers that are generated at once. Default: as many as fit, up to 64."""
    json: bool = False
    """Print a line of JSON for each answer."""
    classify: bool = False
    """Answer with the likeliest of the labels that the run saved, and give a confidence."""
    labels: list[str] | None = None
    """Classify with these labels, as in `'[yes, no]'`."""
    output: str | None = None
    """Write the rows of `prompt_file` with their answers to this `.csv` file, instead of printing them."""
    overwrite: bool = False
    """Replace `output` if it exists."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(given is not None for given in (self.prompt, self.messages, self.prompt_file)) != 1:
            raise OptionError("Give either --prompt TEXT, --messages JSON or --prompt_file FILE.")
        for name in ("limit", "num_samples", "batch_size"):
            require_positive(name, getattr(self, name))
        if self.prompt_file is None and (self.limit or self.data.encoding):
            raise OptionError("limit and data.encoding apply to --prompt_file. Name a file, or remove them.")
        if self.num_samples > 1 and not self.temperature:
            raise OptionError(f"num_samples is {self.num_samples}, but at temperature 0 all would be equal. Raise it.")
        if self.output is not None and not (self.prompt_file and self.output.lower().endswith(".csv")):
            raise OptionError("output takes the name of a .csv file, for the rows of --prompt_file. Give both.")
        if self.overwrite and self.output is None:
            raise OptionError("overwrite applies to --output. Name a file, or remove it.")
        check_labels("--labels", self.labels)
        sampling = [each.name for each in fields(SamplingOptions) if getattr(self, each.name) != each.default]
        if self.is_classifying and sampling:
            raise OptionError(f"Classifying takes the likeliest label and generates no text, so remove {sampling[0]}.")

    @property
    def is_classifying(self) -> bool:
        return self.classify or self.labels is not None


@dataclass(frozen=True)
class EvaluateOptions(ModelOptions):
    """Measure a model on its run's held-out rows, on a data file, or on tasks of lm-evaluation-harness."""

    data: DataOptions = field(default_factory=DataOptions)
    tasks: str | list[str] | None = None
    """Names or YAML files of lm-evaluation-harness tasks, with commas between them. Needs `litlora[eval]`."""
    num_fewshot: int | None = None
    """Few-shot examples before each question of a task. Default: the task's own number."""
    limit: int | None = None
    """Read only this many rows of the data, and of each task."""
    compare: bool = True
    """Also measure an adapter's base model."""
    exact_match: bool = True
    """Generate an answer to each row and compare it with the data's, and classify it if there are labels. `false`
    measures only the loss, which is much faster."""
    max_new_tokens: int | None = None
    """The most tokens in an answer to a row of the data. Default: twice the expected answer's tokens plus 16, and 4096
    more for a model that reasons first."""
    stop: str | list[str] | None = None
    """An answer to a row of the data ends before this text. A base model often lacks a token to stop with."""
    batch_size: int | None = None
    """Answers that are generated at once. Default: as many as fit, up to 64."""
    seed: int = 1234
    """Seeds the choice of few-shot examples."""
    json: bool = False
    """Print the figures and every answer as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        SamplingOptions(stop=self.stop)
        for name in ("limit", "max_new_tokens", "batch_size"):
            require_positive(name, getattr(self, name))
        require_range("num_fewshot", self.num_fewshot, 0)
        require_range("seed", self.seed, 0, below=2**32)
        if self.num_fewshot is not None and not self.tasks:
            raise OptionError("num_fewshot applies to --tasks, and there are none. Name some, or leave it out.")
        if not self.exact_match and (self.stop or self.max_new_tokens):
            raise OptionError("stop and max_new_tokens end answers, but exact_match false generates none. Remove them.")
        for name in ("val_path", "val_split_fraction", "seed", "weights"):
            if getattr(self.data, name) is not None:
                raise OptionError(
                    f"evaluate reads the rows of --data in order, and holds none out. Remove data.{name}."
                )
