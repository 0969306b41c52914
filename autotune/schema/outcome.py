"""Re-export the names of the modules that hold outcomes and trials."""  # TEMPORARY

from autotune.schema.outcome_json import entry_json as entry_json  # TEMPORARY
from autotune.schema.outcome_json import run_json as run_json  # TEMPORARY
from autotune.schema.outcome_types import Evidence as Evidence  # TEMPORARY
from autotune.schema.outcome_types import Fidelity as Fidelity  # TEMPORARY
from autotune.schema.outcome_types import Figures as Figures  # TEMPORARY
from autotune.schema.outcome_types import Launched as Launched  # TEMPORARY
from autotune.schema.outcome_types import Outcome as Outcome  # TEMPORARY
from autotune.schema.outcome_types import Status as Status  # TEMPORARY
from autotune.schema.outcome_types import spread_of as spread_of  # TEMPORARY
from autotune.schema.prediction import Prediction as Prediction  # TEMPORARY
from autotune.schema.trial import Trial as Trial  # TEMPORARY
from autotune.schema.trial import current_trials as current_trials  # TEMPORARY
from autotune.schema.trial import latest_attempts as latest_attempts  # TEMPORARY
from autotune.schema.trial import with_the_same_peak_flops as with_the_same_peak_flops  # TEMPORARY
