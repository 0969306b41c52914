"""Give each result that is a table its rows, its summary and its HTML for a notebook.

Importing this package registers them with the functions of autotune/schema/tabular.py.
"""

from autotune.display.notebook import plain_tables, plan, plan_rows, recipes, sweep

__all__ = ["plain_tables", "plan", "plan_rows", "recipes", "sweep"]
