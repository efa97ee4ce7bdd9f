"""Writes named tensors to safetensors files of bounded size, so that a whole model never has to be in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from llm_rl.errors import InputError, briefly, is_out_of_memory

NamedTensors = Iterable[tuple[str, Tensor]]

FILE_BYTES = 1 << 30


@contextmanager
def explaining_unreadable_weights(name: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Turns a failure to read the weights of the model `name` into an `InputError`.

    Running out of memory is not the files' fault, so that error passes through to the caller, who has advice for it.
    """
    errors: tuple[type[Exception], ...] = (OSError, RuntimeError, SafetensorError, *other_errors)
    try:
        yield
    except errors as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot load the weights of '{name}': {briefly(error)}\nFetch its files again, or correct model.name."
        ) from None


def in_buckets(tensors: NamedTensors, limit: int, size_of: Callable[[Tensor], int]) -> Iterator[dict[str, Tensor]]:
    """Yields consecutive tensors in buckets of at most `limit`. A larger tensor gets a bucket of its own."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + size_of(tensor) > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += size_of(tensor)
    if bucket:
        yield bucket


def write_tensors(tensors: NamedTensors, folder: Path, prefix: str) -> dict[str, str]:
    """Writes the tensors into `folder`, and returns the name of each one's file.

    They go to PREFIX.safetensors, or to PREFIX-1.safetensors and so on if they do not fit in one file.
    """
    on_host = ((name, tensor.cpu().contiguous()) for name, tensor in tensors)
    files: dict[str, str] = {}
    numbers = count(1)
    for bucket in in_buckets(on_host, FILE_BYTES, lambda tensor: tensor.nbytes):
        file = f"{prefix}-{next(numbers)}.safetensors"
        # safetensors refuses tensors that share memory, as tied ones and views of a flat buffer do.
        owners = {tensor.untyped_storage().data_ptr() for tensor in bucket.values()}
        separate = bucket if len(owners) == len(bucket) else {name: tensor.clone() for name, tensor in bucket.items()}
        save_file(separate, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(bucket, file)
        bucket.clear()
        separate.clear()
    if len(set(files.values())) == 1:
        return dict.fromkeys(files, (folder / file).rename(folder / f"{prefix}.safetensors").name)
    return files


def tensor_files(folder: Path, prefix: str) -> list[Path]:
    """Returns the files that `write_tensors` wrote with this prefix, in order."""
    return [*folder.glob(f"{prefix}.safetensors"), *sorted(folder.glob(f"{prefix}-*.safetensors"), key=_number)]


def _number(file: Path) -> int:
    return int(file.stem.rpartition("-")[2])
