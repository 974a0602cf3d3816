"""With `--logger quantmill`, Snakemake tells a listener about its jobs in place of listing them on the screen.

Snakemake finds a plugin by the name of its package, and imports it at every start, so this one imports no quantmill.
"""

import logging
import sys
from collections.abc import Mapping
from typing import Any, Protocol

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

_NOTHING_TO_DO = "Nothing to be done"
# Snakemake says these things about a job that failed, which has already said what went wrong.
_FAILURE_ECHOES = (
    "RuleException:\nCalledProcessError",
    "Exiting because a job execution failed",
    "WorkflowError:\nAt least one job did not complete successfully",
)


class Listener(Protocol):
    """A listener is called from the thread of Snakemake's log. A job is known by Snakemake's number for it."""

    def idle(self) -> None: ...
    def started(self, number: int, rule: str, wildcards: Mapping[str, str], *, local: bool) -> None: ...
    def finished(self, number: int) -> None: ...
    def failed(self, number: int) -> None: ...


class LogHandler(LogHandlerBase):
    """All is printed until there is a listener and the run has begun. Snakemake's log file always has everything."""

    writes_to_stream = True
    writes_to_file = has_filter = has_formatter = needs_rulegraph = False

    listener: Listener | None = None
    _has_begun = False

    @property
    def must_list_jobs(self) -> bool:
        """Say whether a flag such as `--dry-run` or `--quiet` chooses what is printed."""
        settings = self.common_settings
        return bool(settings.dryrun or settings.quiet or settings.printshellcmds or settings.debug_dag)

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        if event == LogEvent.WORKFLOW_STARTED:
            self._has_begun = True
        try:
            if self.listener and self._has_begun:
                self._divert(self.listener, event, record)
            else:
                self._print(record)
        except Exception:  # It would end the thread, and nothing more would be shown.
            self.handleError(record)

    def _divert(self, listener: Listener, event: LogEvent | None, record: Any) -> None:
        if event == LogEvent.JOB_INFO:
            listener.started(record.jobid, record.rule_name, record.wildcards, local=record.local)
        elif event == LogEvent.JOB_FINISHED:
            listener.finished(record.job_id)
        elif event == LogEvent.JOB_ERROR:
            listener.failed(record.jobid)
        elif record.msg.startswith(_NOTHING_TO_DO):
            listener.idle()
        elif event == LogEvent.GROUP_ERROR or record.msg.startswith(_FAILURE_ECHOES):
            return
        elif record.levelno >= logging.WARNING:
            self._print(record)

    def _print(self, record: logging.LogRecord) -> None:
        stream = sys.stdout if self.common_settings.stdout else sys.stderr
        stream.write(self.format(record) + "\n")
        stream.flush()
