"""Named tensors in safetensors files of bounded size, so that writing a model never needs all of it in memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]

FILE_BYTES = 1 << 30


def in_buckets(tensors: NamedTensors, limit: int, size_of: Callable[[Tensor], int]) -> Iterator[dict[str, Tensor]]:
    """A bucket is over the limit only where one tensor is so alone."""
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
    """Writes STEM.safetensors or, if they do not fit, STEM-1.safetensors and so on. Gives each tensor's file."""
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
    return [*folder.glob(f"{prefix}.safetensors"), *sorted(folder.glob(f"{prefix}-*.safetensors"), key=_number)]


def _number(file: Path) -> int:
    return int(file.stem.rpartition("-")[2])
