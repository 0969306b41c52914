"""Each training framework has a folder here, with its limits, its config keys and its log format.

A folder's `target.py` describes it as `TARGET`. To add a framework, write such a folder and a
profile in conf/framework/ whose `target` is the folder's name, with - for _.
"""

import pkgutil

TARGET_NAMES = tuple(
    module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.ispkg
)
