"""A model that only another library can read, such as SDNQ. `compare` has diffusers or transformers load it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from dqc.checkpoint.layout import COMPUTE_DTYPES
from dqc.checkpoint.stored_model import StoredModel
from dqc.checkpoint.tensor_files import commonest_dtype, read_header, some_names
from dqc.errors import DqcError, first_line
from dqc.models import classes
from dqc.models.classes import CONFIG_KEY

PICKLE_SUFFIX = ".bin"


class Library(NamedTuple):
    module: str
    package: str


BITSANDBYTES = Library("bitsandbytes", "bitsandbytes")
# By `quant_method`. Some others are left out because they fetch their kernels from the hub, and those are code.
LIBRARIES = {
    "sdnq": Library("sdnq", "sdnq"),
    "torchao": Library("torchao", "torchao"),
    "bitsandbytes": BITSANDBYTES,
    "quanto": Library("optimum.quanto", "optimum-quanto"),
    "auto-round": Library("auto_round", "auto-round"),
    "entropack": Library("entropack", "entropack"),
}


def library_for(config: dict[str, Any]) -> Library | None:
    if not isinstance(settings := config.get(CONFIG_KEY), dict):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Early configs name no method.
        return BITSANDBYTES
    return LIBRARIES.get(str(settings.get("quant_method")))


@dataclass(frozen=True, kw_only=True)
class LibraryModel(StoredModel):
    """It has no `tensors`, since dqc reads none of them."""

    # None: it is unquantized, in pickles.
    library: Library | None
    weight_files: tuple[Path, ...]

    @classmethod
    def of(cls, model_class: Any, folder: Path, config: dict[str, Any], files: list[Path]) -> LibraryModel:
        library = library_for(config)
        try:
            if library:
                import_module(library.module)  # That is also how SDNQ makes itself known to transformers.
        except ImportError as error:
            assert library is not None
            raise DqcError(
                f"{folder} needs {library.package}, which cannot be imported ({first_line(error)}). "
                f"Run `pip install -U {library.package}`."
            ) from error
        dtype = _dtype_of(files, classes.build_on_meta(model_class, config).state_dict())
        notes = (f"{folder.name} is loaded and run by {library.package}, with its own kernels.",) if library else ()
        return cls(model_class, folder, config, None, {}, dtype, notes, library=library, weight_files=(*files,))

    @property
    def files(self) -> list[Path]:
        return list(self.weight_files)

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def load(self, dtype: torch.dtype, device: torch.device, home: torch.device) -> nn.Module:
        """It computes on `device`, and its weights rest at `home`. bitsandbytes can only load where it computes."""
        placement = {"device_map": {"": device}} if self.library == BITSANDBYTES else {}
        is_pickled = self.files[0].suffix == PICKLE_SUFFIX
        options = {"use_safetensors": not is_pickled, "local_files_only": True, "output_loading_info": True}
        try:
            with _bitsandbytes_on_a_cpu(self.library == BITSANDBYTES and device.type == "cpu"):
                model, outcome = self.model_class.from_pretrained(self.origin, dtype=dtype, **placement, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each library raises its own.
            raise DqcError(
                f"{classes.library_of(self.model_class)} cannot load {self.origin} ({first_line(error)}). Upgrade it "
                "and the library that wrote the folder, or download the folder again."
            ) from error
        # Both libraries would go on with random weights, and transformers with codes for weights.
        # Not by the parameters: quanto's still say `meta` once their codes are loaded.
        unfilled = (name for name, value in model.state_dict().items() if getattr(value, "is_meta", False))
        if missing := sorted({*outcome["missing_keys"], *unfilled}):
            raise DqcError(f"{self.origin} lacks {some_names(missing)}. Copy or download it again.")
        if self.library and getattr(model, "hf_quantizer", None) is None:
            raise DqcError(f"{self.library.package} did not take {self.origin} for its own. Upgrade it.")
        if self.library != BITSANDBYTES:
            return model.to(home).eval()
        _without_packed_cpu_kernel(model)
        return model.eval()


def _dtype_of(files: list[Path], wanted: dict[str, torch.Tensor]) -> torch.dtype:
    """That of the tensors which were left unquantized. A pickle shows nothing until it is loaded."""
    if files[0].suffix == PICKLE_SUFFIX:
        return torch.bfloat16
    stored = (tensor for path in files for name, tensor in read_header(path).items() if name in wanted)
    return commonest_dtype(stored, COMPUTE_DTYPES.values())


def _without_packed_cpu_kernel(model: nn.Module) -> None:
    """bitsandbytes 0.51's AVX-512 kernel takes 12 dB off the toy FLUX, which a report would blame on the file."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            setattr(module, "support_avx512bf16_for_cpu", False)  # noqa: B010


@contextmanager
def _bitsandbytes_on_a_cpu(is_needed: bool) -> Iterator[None]:
    """bitsandbytes runs on CPUs, and diffusers still asks for a GPU. This can go when it stops."""
    if not is_needed:
        yield
        return
    quantizers = import_module("diffusers.quantizers.bitsandbytes")
    kinds = quantizers.BnB4BitDiffusersQuantizer, quantizers.BnB8BitDiffusersQuantizer
    checks = {kind: kind.validate_environment for kind in kinds}
    try:
        for kind in kinds:
            kind.validate_environment = lambda *unused, **unused_keys: None
        yield
    finally:
        for kind, check in checks.items():
            kind.validate_environment = check
