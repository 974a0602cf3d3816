"""The display shows a run as live bars in a terminal, and as plain lines anywhere else."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from quantmill import text
from quantmill.jobs import progress
from quantmill.workflow.events import MARK, Event

_PLAIN_SECONDS = 60
_TRUSTED_SECONDS = 60  # The estimates count as much as this much measured time, so one quick job does not sway them.
_MOST_LINES = 12
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PREAMBLE = re.compile(r"Using .* for setting default command line arguments\.|Assuming unrestricted shared file.*")
_STYLES = {"error": "red", "warning": "yellow"}


@dataclass
class _Job:
    event: Event
    since: float

    @property
    def is_waiting(self) -> bool:
        return self.event.queued and not progress.file_for(self.event.log).exists()


class Display:
    def __init__(self, console: Console, news: Callable[[], str] = str) -> None:
        """`news` is asked at each refresh, and any text that it gives goes to standard output."""
        self.console, self._news = console, news
        self.has_catalog = False
        self._live = _bars(console)
        self._running: dict[str, _Job] = {}
        self._failed: set[str] = set()
        self._said: set[str] = set()
        self._planned, self._done, self._done_seconds = Event(kind="planned"), 0, 0.0
        self._since = self._last_line = time.monotonic()

    @property
    def has_queued_jobs(self) -> bool:
        return any(job.event.queued for job in self._running.values())

    def take(self, line: str) -> None:
        """Show one line of Snakemake's standard error, which is an event or a message."""
        message, mark, event = line.rpartition(MARK + '{"kind"')
        if message:
            self.say(message)
        if mark:
            self._handle(Event.model_validate_json('{"kind"' + event))
        elif not _PREAMBLE.fullmatch(line):
            self.say(line)

    def say(self, message: str) -> None:
        self._said.add(message)
        self._last_line = time.monotonic()
        style = _STYLES.get(message.partition(":")[0], "")
        self.console.print(Text(_CONTROL.sub("?", message), style), soft_wrap=True)

    def _handle(self, event: Event) -> None:
        if event.kind == "planned":
            self._planned, self._since = event, time.monotonic()
            jobs = "1 job" if event.jobs == 1 else f"{event.jobs} jobs"
            self.say(f"{jobs} to run. Snakemake's own listing is in {event.log}")
            if self.console.is_interactive:
                self._live.start()
        elif event.kind == "idle":
            self.say("Nothing to be done: everything is up to date.")
        elif event.kind == "catalog":
            self.has_catalog = True
        elif event.kind == "started":
            self._running[event.log] = _Job(event, time.monotonic())
        elif job := self._running.pop(event.log, None):
            self._end(job, event)

    def _end(self, job: _Job, event: Event) -> None:
        for message in (message for message in event.messages if message not in self._said):
            self.say(message)
        progress.file_for(event.log).unlink(missing_ok=True)
        outcome = f": {event.result}" if event.result else ""
        if event.kind == "failed":
            self._failed.add(event.log)
            outcome = f": failed; its log is {event.log}"
        else:
            self._failed.discard(event.log)
            self._done, self._done_seconds = self._done + 1, self._done_seconds + job.event.seconds
        if outcome or not self.console.is_interactive:
            self.say(f"[{self._count()}] {job.event.title} ({_clock(time.monotonic() - job.since)}){outcome}")

    def refresh(self) -> None:
        """Redraw the bars. Without a terminal, say what is running if nothing has been said for a minute."""
        self._announce(self._news())
        if not (self._live.is_started or (self._running and time.monotonic() - self._last_line > _PLAIN_SECONDS)):
            return
        lines = self._lines()
        if not self._live.is_started:
            for title, share, state in lines:
                self.say(f"{title}: {'' if share is None else f'{share:.0%}, '}{state}")
            return
        grid = Table.grid(padding=(0, 2))
        for width in (None, 20, 4, None):
            grid.add_column(width=width, no_wrap=True)
        for title, share, state in lines:
            bar = ProgressBar(total=None if share is None else 1, completed=share or 0)
            grid.add_row(Text(title), bar, "" if share is None else f"{share:.0%}", Text(_CONTROL.sub("?", state)))
        self._live.update(grid, refresh=True)

    def _announce(self, news: str) -> None:
        if not news:
            return
        has_bars = self._live.is_started
        self._live.stop()
        print(news, flush=True)
        if has_bars:  # A new display, because a restarted one would first erase as many lines as it last had.
            self._live = _bars(self.console)
            self._live.start()

    def _lines(self) -> list[tuple[str, float | None, str]]:
        """Return the title, the finished share and the state of each running job, and then those of the whole run."""
        now, lines, done_seconds = time.monotonic(), [], self._done_seconds
        active = [job for job in self._running.values() if not job.is_waiting]
        for job in active:
            bar, spent = progress.read(job.event.log), now - job.since
            state = [_clock(spent)]
            if bar:
                state.append(bar.activity)
                if bar.seconds_left:
                    state.append(f"{_clock(bar.seconds_left)} left")
            elif spent < job.event.seconds:
                state.append(f"{text.duration(job.event.seconds - spent)} left")
            done_seconds += bar.share * job.event.seconds if bar else min(spent, 0.9 * job.event.seconds)
            lines.append((job.event.title, bar.share if bar else None, ", ".join(filter(None, state))))
        pace = (now - self._since + _TRUSTED_SECONDS) / (done_seconds + _TRUSTED_SECONDS)
        all_seconds = max(self._planned.seconds, done_seconds + 1)
        others = {"more running": len(lines) - _MOST_LINES, "queued": len(self._running) - len(active)}
        counts = [f"{count} {what}" for what, count in (others | {"failed": len(self._failed)}).items() if count > 0]
        state = [_clock(now - self._since), f"{text.duration(pace * (all_seconds - done_seconds))} left", *counts]
        return [*lines[:_MOST_LINES], (f"Total, {self._count()} jobs", done_seconds / all_seconds, ", ".join(state))]

    def _count(self) -> str:
        return f"{self._done}/{max(self._planned.jobs, self._done)}"

    def close(self) -> None:
        if self._live.is_started:
            self._live.stop()
        for log in self._running:
            progress.file_for(log).unlink(missing_ok=True)
        if self._planned.jobs:
            failed = f", and {len(self._failed)} failed" if self._failed else ""
            self.say(f"{self._count()} jobs finished in {_clock(time.monotonic() - self._since)}{failed}.")


def _bars(console: Console) -> Live:
    return Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)


def _clock(seconds: float) -> str:
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}" if hours else f"{rest // 60}:{rest % 60:02}"
