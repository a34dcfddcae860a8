"""Where a model's stubs run: in the host's Python, in the model's own, or in the host itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing

from pb_runtime.host.model_object import KeptObject, PickledObject
from pb_runtime.host.process import Interpreter
from pb_runtime.log import log
from pb_runtime.options import Options, seconds_option
from pb_runtime.repository import Config, ModelSource, parameter
from pb_runtime.repository.config import invalid


def choose_interpreter(
    options: Options,
    source: ModelSource,
    config: Config,
    require_open: Callable[[], None],
    cleanup: ExitStack,
) -> Interpreter:
    """Blocks while an environment is made. A build ends with the runtime, or with `cleanup`."""
    given = [key for key in ("EXECUTION_ENV_PATH", "PB_REQUIREMENTS") if parameter(config, key)]
    if len(given) > 1:
        raise invalid(config, f"{' and '.join(given)} each give it an environment; remove one")
    model = None if source.added is None else source.added.model
    if options.in_process or isinstance(model, KeptObject):
        if given:
            log.warning("model '%s' runs in process, without its %s", source.name, given[0])
        return Interpreter(in_process=True, model=model)
    if isinstance(model, PickledObject):  # a later `add` closes it, while this model still drains
        model = cleanup.enter_context(closing(model.copy()))
    variables: dict[str, str | None] = {"PB_STUB_AUDIT": "1" if options.audit else None}
    if not given:
        return Interpreter(environment=variables, model=model, import_path=_shared_path(options))
    from pb_runtime.repository import environments  # tarfile is slow to import
    from pb_runtime.repository.installer import Installer

    if given == [environments.REQUIREMENTS]:
        installer = Installer(source.name, seconds_option(config, "PB_LOAD_TIMEOUT"), require_open)
        cleanup.callback(installer.kill)
        python, its_variables = environments.build_environment(config, source.directory, installer)
    else:
        python, its_variables = environments.find_environment(config, source.directory)
    return Interpreter(str(python), its_variables | variables, model=model)


def _shared_path(options: Options) -> tuple[str, ...]:
    entries = sys.path if options.shares_imports else []
    return tuple(os.path.abspath(entry) for entry in entries if isinstance(entry, str))
