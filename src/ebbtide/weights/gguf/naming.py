"""What the names of GGUF files say: which are parts of one model, and which has a given quant."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.layout import MAX_SHARDS, is_gguf_name

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII | re.DOTALL)
# Vision towers, MTP heads and the statistics that guided quantising come in the same format.
_NOT_A_MODEL = re.compile(r"^\.|mmproj|^mtp-|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r".*?[._-]((?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32))\w*)", re.IGNORECASE)
_MOST_LISTED = 40
# Of an mmproj. Its weights take 16 bits in memory, whatever they have in the file.
_PREFERRED_TYPES = ("f16", "fp16", "bf16", "f32", "fp32")


def split_name(name: str) -> tuple[str, str | None]:
    """Parts `place:quant` and `owner/repo/file.gguf`. Any other GGUF file has no place."""
    place, colon, wanted = name.rpartition(":")
    if colon and place and wanted:
        return place, wanted
    if not is_gguf_name(name):
        return name, None
    *repository, file = name.split("/", 2)
    return ("/".join(repository), file) if len(repository) == 2 else ("", None)


def all_parts(name: str) -> list[str]:
    """The names of all the files of the model that `name` is a file of."""
    match = _PART.fullmatch(name)
    if match is None:
        return [name]
    stem, count, suffix = match.groups()
    if not 1 <= int(count) <= MAX_SHARDS:
        raise ModelLoadError(f"{name} claims {int(count):,} parts; the limit is {MAX_SHARDS:,}.")
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def matching_models(names: Iterable[str], wanted: str | None) -> list[str]:
    """One file of each model that `wanted` may mean. It is a quant, a file's name, or None."""
    files = sorted(filter(is_gguf_name, names), key=lambda name: (len(name), name))
    if wanted is not None and is_gguf_name(wanted):
        return [name for name in files if name == wanted]
    models: dict[str, str] = {}  # where a model is there both whole and in parts, the whole one
    for name in files:
        if not _NOT_A_MODEL.search(PurePosixPath(name).name):
            models.setdefault(stem_of(name), name)
    if wanted is None:
        return list(models.values())
    exact = [name for name in models.values() if quant_of(name).lower() == wanted.lower()]
    inside = re.compile(rf"(^|[./-]){re.escape(wanted)}[./-]", re.IGNORECASE)
    return exact or [name for name in models.values() if inside.search(name)]


def choose_model(place: str, names: Collection[str], wanted: str | None) -> str:
    """`place` is the folder or the hub id that has `names`."""
    matches = matching_models(names, wanted)
    if len(matches) == 1:
        return matches[0]
    models = matches or matching_models(names, None)
    if not models:
        raise ModelLoadError(f"{place} has no GGUF file of a model.")
    choices = list(map(quant_of, models))
    if "" in choices or len(set(choices)) < len(choices):
        choices = models
    listed = ", ".join(map(shown, sorted(choices)[:_MOST_LISTED]))
    problem = "several GGUF models" if matches else "no GGUF model"
    named = "" if wanted is None else f" named {shown(wanted)}"
    raise ModelLoadError(f"{place} has {problem}{named}. Write {place}:NAME with one of {listed}.")


def choose_mmproj(names: Collection[str], model: str, is_repository: bool) -> str | None:
    """The vision tower of the file `model`, among the names in one folder.

    Another model's tower may fit and answer wrongly. So it must be named after this model, unless
    the folder has the files of only one model, as a repository of the hub is taken to.
    """
    towers = [
        name
        for name in names
        if is_gguf_name(name) and "mmproj" in name.lower() and not name.startswith(".")
    ]
    own = [name for name in towers if _subject(name) == _subject(model)]
    if not own and len(set(map(_subject, towers))) == 1:
        models = {_subject(name) for name in (model, *matching_models(names, None))}
        own = towers if is_repository or len(models) == 1 else []

    def preference(name: str) -> tuple[int, str]:
        kind = quant_of(_without_mark(name))
        return (*_PREFERRED_TYPES, kind).index(kind), name

    return min(own, key=preference, default=None)


def _subject(name: str) -> str:
    """What a file's name says of its model, without its quant and its punctuation."""
    plain = _without_mark(name)
    return re.sub(r"[\W_]", "", stem_of(plain).removesuffix(quant_of(plain)))


def _without_mark(name: str) -> str:
    """Publishers put "mmproj" first, last or before the quant."""
    return stem_of(name).lower().replace("mmproj", "").strip("._-") + ".gguf"


def stem_of(name: str) -> str:
    part = _PART.fullmatch(name)
    return part[1] if part else name[: -len(".gguf")]


def quant_of(name: str) -> str:
    match = _QUANT.fullmatch("-" + PurePosixPath(stem_of(name)).name)
    return match[1] if match else ""
