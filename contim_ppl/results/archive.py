"""A fit as one netCDF file: the posterior as ArviZ reads it, and beside it all the rest."""

import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
import xarray as xr

from contim_ppl.results.manifest import Decoder, Encoder
from contim_ppl.results.posterior import Posterior
from contim_ppl.results.safe_write import write_netcdf

FORMAT_VERSION = 2
_VERSION, _CHECKSUM, _GROUP = "contim_ppl_format", "contim_ppl_checksum", "contim_ppl"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def write(fit: Posterior, path: str | os.PathLike[str]) -> None:
    """Write a fit. A file already at `path` stays whole until the new one is complete."""
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no such folder. Create it first.")
    if path.exists() and not path.is_file():
        raise ValueError(f"Cannot save to {path}, which is not a file. Give a name like fit.nc.")
    posterior = _writable(fit.posterior)
    encoder = Encoder(_draws(posterior))
    manifest = json.dumps(encoder.record(fit))
    pools = encoder.pools()
    rest = xr.Dataset({kind: (f"{kind}_entry", pool) for kind, pool in pools.items()})
    attrs = {_VERSION: FORMAT_VERSION, _CHECKSUM: _checksum(manifest, _draws(posterior), pools)}
    groups = {"/": xr.Dataset(attrs=attrs), "posterior": posterior}
    tree = xr.DataTree.from_dict(groups | {_GROUP: rest.assign(manifest=manifest)})
    write_netcdf(tree, path)


def read(path: str | os.PathLike[str], kinds: Sequence[type]) -> tuple[Any, int]:
    """Read a fit that is of one of these classes, as it was written, and its format version."""
    path = Path(path).expanduser()
    with path.open("rb") as file:
        is_netcdf = file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
        try:
            version, checksum = _header(file) if is_netcdf else (None, None)
            if version is not None and 0 < version <= FORMAT_VERSION:
                return _decoded(file, checksum, kinds), version
        except (OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is cut short or damaged ({error}). Copy it again, or save the fit again."
            ) from error
    if version is None:
        raise ValueError(
            f"{path} is not a fit that fit.save wrote. For a file of events use cp.read_edges, "
            "and for other netCDF files arviz.from_netcdf."
        )
    raise ValueError(
        f"{path} has format version {version}, and this contim_ppl reads up to version "
        f"{FORMAT_VERSION}. Upgrade contim_ppl."
    )


def _header(file: BinaryIO) -> tuple[int | None, int | None]:
    with h5py.File(file) as root:
        found = [root.attrs.get(name) for name in (_VERSION, _CHECKSUM)]
    version, checksum = (None if value is None else np.asarray(value).item() for value in found)
    return version, checksum


def _decoded(file: BinaryIO, checksum: int | None, kinds: Sequence[type]) -> Any:
    def group(name: str) -> xr.Dataset:
        file.seek(0)
        as_stored: Any = {"decode_times": False, "decode_timedelta": False, "mask_and_scale": False}
        return xr.load_dataset(file, group=name, engine="h5netcdf", **as_stored)

    draws, pools = _draws(group("posterior")), _draws(group(_GROUP))
    manifest = str(pools.pop("manifest").item())
    if _checksum(manifest, draws, pools) != checksum:
        raise ValueError("its checksum is wrong")
    return Decoder(draws, pools, kinds).value(json.loads(manifest))


def _draws(dataset: xr.Dataset) -> dict[str, np.ndarray]:
    return {str(name): variable.to_numpy() for name, variable in dataset.items()}


def _checksum(manifest: str, *groups: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(manifest.encode())
    for arrays in groups:
        for name in sorted(arrays):
            checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return checksum


def _writable(posterior: xr.Dataset) -> xr.Dataset:
    """The posterior with names and coordinates that netCDF takes. The manifest has the rest."""
    slashed = [str(name) for name in posterior.variables if "/" in str(name)]
    posterior = posterior.rename({name: name.replace("/", ".") for name in slashed})
    text = {
        name: np.array([str(entry).replace("\0", "\\0") for entry in index], object)
        for name, index in posterior.indexes.items()
        if posterior[name].dtype.kind in "OUT"
    }
    return posterior.assign_coords(text)
