import os

from forebay.processes.calls import run_child

os.nice(19)  # before Arrow and DuckDB load

from forebay.query.console.process import QueryProcess  # noqa: E402

run_child(QueryProcess.start)
