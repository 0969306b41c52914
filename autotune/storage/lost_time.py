"""Keep count of the device time of runs that no trial records, such as those that were cut off."""

from pathlib import Path

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from autotune.schema.errors import AutotuneError
from autotune.schema.sweep_files import LOST_TIME
from autotune.storage.files import write_json

_DEVICE_S_BY_RUN = TypeAdapter(dict[str, NonNegativeFloat], config={"allow_inf_nan": False})


def lost_device_s(sweep: Path) -> float:
    """Return the device-seconds that the sweep in this folder has spent on such runs."""
    return sum(_read(sweep).values())


def record_lost_time(sweep: Path, run_name: str, device_s: float) -> None:
    """Store one run's device-seconds, in place of any earlier figure under its name."""
    stored = _read(sweep)
    if stored.get(run_name, 0) != device_s:
        write_json(sweep / LOST_TIME, stored | {run_name: device_s})


def _read(sweep: Path) -> dict[str, float]:
    try:
        return _DEVICE_S_BY_RUN.validate_json((sweep / LOST_TIME).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValidationError) as error:
        raise AutotuneError(
            f"{sweep / LOST_TIME} is damaged. Delete it, and the GPU-hours of the runs that were "
            "cut off are no longer counted."
        ) from error
