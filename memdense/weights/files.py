"""Reading the tensors in a checkpoint, and saying what is wrong with a file that has none."""

from collections.abc import Iterator, Mapping
from itertools import starmap
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from torch import Tensor, nn

from .._utils.dimensions import Conv
from .unpickling import ZIP_SIGNATURE, load_with_stand_ins, named_objects

CHECKPOINT_NAME = "checkpoint.pt"  # In a training run's folder.
_PICKLE_SIGNATURE = b"\x80"
_ZIP_DIRECTORY = 0x10  # Among a record's MS-DOS attributes.
_CHUNK_BYTES = 2**20
_WRONG_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull` to fetch the weights",
    b"<": "is a web page, not weights. Download the file that the page links to",
    b"\x89HDF": "is an HDF5 file, as Keras writes. Load it with Keras",
}


class WeightSource(NamedTuple):
    """The tensors of a file or a dict, flattened."""

    # Every tensor in nested dicts and lists, under the keys that lead to it, joined by dots.
    tensors: dict[str, Tensor]
    # For each, the keys that lead to the dict that holds it.
    containers: dict[str, tuple[str, ...]]
    # Whether it also holds a network as a module, whose tensors are not read.
    has_model: bool

    def state_dict_with(self, key: str) -> set[str]:
        """The keys of all the tensors in the same dict as `key`."""
        return {
            other
            for other, container in self.containers.items()
            if container == self.containers[key]
        }


def is_count(key: str) -> bool:
    """thop leaves its counts of operations on the modules that it has profiled, as buffers."""
    return key.rpartition(".")[2] in ("total_ops", "total_params")


def is_conv_weight(key: str, tensor: Tensor) -> bool:
    return key.endswith(".weight") and tensor.ndim > 2


def source_of(source: object) -> WeightSource:
    tensors, containers, has_model = {}, {}, False
    for keys, item in _walk(source, (), ()):
        if isinstance(item, Tensor) and not is_count(".".join(keys)):
            tensors[".".join(keys)], containers[".".join(keys)] = item, keys[:-1]
        elif isinstance(item, nn.Module):
            has_model |= any(isinstance(module, Conv) for module in item.modules())
    return WeightSource(tensors, containers, has_model)


def _walk(
    item: object, keys: tuple[str, ...], parents: tuple[int, ...]
) -> Iterator[tuple[tuple[str, ...], object]]:
    if not isinstance(item, Mapping | list | tuple):
        yield keys, item
    elif id(item) not in parents:
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _walk(child, (*keys, str(key)), (*parents, id(item)))


def checkpoint_at(path: Path) -> Path:
    """A run's folder stands for its checkpoint."""
    return path / CHECKPOINT_NAME if path.is_dir() else path


def read_source(path: Path) -> WeightSource:
    """The format is told from the contents: suffixes such as `.pth.tar` say nothing."""
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError(f"{path} is empty. Download or save it again")
    if start[8:10] == b'{"':  # A JSON header, after its length.
        return source_of(_read_safetensors(path))
    if start.startswith((ZIP_SIGNATURE, _PICKLE_SIGNATURE)):
        require_intact(path)
        return _read_torch(path)
    for signature, explanation in _WRONG_FORMATS.items():
        if start.lstrip().startswith(signature):
            raise ValueError(f"{path} {explanation}")
    raise ValueError(
        f"{path} was not written by torch.save or safetensors: it starts with {start[:16]!r}. "
        "If it is an archive, unpack it first"
    )


def require_intact(path: Path) -> None:
    """Raise a ValueError if a zip from `torch.save` fails its CRCs, which `torch.load` ignores.

    Any other file passes: safetensors and torch's legacy format carry no checksum.
    """
    with path.open("rb") as file:
        if file.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE:
            return
        try:
            with ZipFile(file) as archive:
                # No CRC covers this flag, and torch leaves a tensor that has it uninitialised.
                records = [record for record in archive.infolist() if not record.is_dir()]
                if any(record.external_attr & _ZIP_DIRECTORY for record in records):
                    raise BadZipFile("a record is marked as a directory")
                # After `set_crc32_options(False)`, torch writes 0 for every CRC.
                for record in filter(lambda record: record.CRC, records):
                    with archive.open(record) as contents:
                        while contents.read(_CHUNK_BYTES):  # The last read checks the CRC.
                            pass
        except Exception as error:  # A damaged zip header can raise nearly anything.
            raise ValueError(
                f"{path} is cut short or damaged ({error}). Download or copy it again"
            ) from error


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    # Imported here to keep `import memdense` quick.
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from error


def _read_torch(path: Path) -> WeightSource:
    names: set[str] = set()
    try:
        names = named_objects(path)
        checkpoint = source_of(load_with_stand_ins(path, names))
    except UnpicklingError as error:
        _refuse_modules(path, names)
        raise ValueError(
            f"{path} cannot be read without running code from it. If you trust it, pass "
            "torch.load(path, weights_only=False) to memdense.load_weights"
        ) from error
    except Exception as error:  # A damaged pickle can raise nearly anything.
        _refuse_modules(path, names)
        raise ValueError(
            f"{path} is cut short or damaged, or is not a checkpoint from torch.save ({error!r})"
        ) from error
    # Modules beside a state dict are harmless: a loss among the hyperparameters, say.
    if not any(starmap(is_conv_weight, checkpoint.tensors.items())):
        _refuse_modules(path, names)
    return checkpoint._replace(has_model=_names_a_model(names))


def _names_a_model(names: set[str]) -> bool:
    return any(name.startswith("torch.nn.modules.conv.") for name in names)


def _refuse_modules(path: Path, names: set[str]) -> None:
    if _names_a_model(names):
        raise ValueError(
            f"{path} holds a whole pickled model, and reading that would run code from the file. "
            "Load it with its own library and call memdense.convert(model), or pass its "
            "state_dict() to memdense.load_weights"
        )
