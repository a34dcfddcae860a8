"""Where a model's stubs run: in the host's Python, in the model's own, or in the host itself."""

from __future__ import annotations

from pb_runtime.host.process import Interpreter
from pb_runtime.log import log
from pb_runtime.options import Options
from pb_runtime.repository import Config, ModelSource, parameter


def choose_interpreter(options: Options, source: ModelSource, config: Config) -> Interpreter:
    has_environment = bool(parameter(config, "EXECUTION_ENV_PATH"))
    if options.in_process or source.name in options.stand_ins:
        if has_environment:
            log.warning("model '%s' runs in process, without its EXECUTION_ENV_PATH", source.name)
        return Interpreter(in_process=True)
    variables: dict[str, str | None] = {"PB_STUB_AUDIT": "1" if options.audit else None}
    if not has_environment:
        return Interpreter(environment=variables)
    from pb_runtime.repository.environments import find_environment  # tarfile is slow to import

    python, its_variables = find_environment(config, source.directory)
    return Interpreter(str(python), its_variables | variables)
