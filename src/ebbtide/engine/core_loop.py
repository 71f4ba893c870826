"""The loop of the engine's process: take commands, run a step, send one report."""

import itertools
import logging
import select
import socket
import time
from collections.abc import Mapping
from typing import assert_never

from ebbtide.config.engine import EngineSettings
from ebbtide.engine import messages
from ebbtide.engine.core import EngineCore
from ebbtide.engine.fetch import fetch_model
from ebbtide.engine.messages import Answer, Command, EngineCoreOutputs
from ebbtide.memory.lease import Lease
from ebbtide.platform.channel import Channel
from ebbtide.platform.failure import Failure
from ebbtide.types.errors import EbbtideError
from ebbtide.types.step import Span

STATS_SECONDS = 0.5  # while busy; a step may be too long for the parent to wait for fresh ones
_LAST_WORDS_SECONDS = 5.0
_MOST_UNSENT_BYTES = 1 << 20  # past this, steps wait for the parent to read their outputs

logger = logging.getLogger(__name__)


class CoreLoop:
    def __init__(self, sock: socket.socket) -> None:
        self._channel = Channel(sock, list[Command])
        self._poll = select.poll()
        self._host: EngineCore
        self._loaded = False
        self._waiting = False
        self._turns = 0
        self._sent_lease: Lease | None = None
        self._stats_due = 0.0

    def read_progress(self) -> int | None:
        """For another thread: a number that rises while work goes on, or None if there is none."""
        if self._waiting or not self._loaded:
            return None
        return self._turns + self._host.progress

    def run(self, models: Mapping[str, EngineSettings], *, serving: bool) -> int:
        """Returns the exit status, once the parent has gone or the engine has failed."""
        try:
            self._load(models, serving)
            while True:
                self._turn()
        except EOFError:
            return 0
        except (EbbtideError, OSError) as error:
            self._send_last_words(Failure.of(error))
        except MemoryError:
            self._send_last_words(Failure("", "out of memory. Lower --memory-limit."))
        except Exception as error:
            logger.exception("The engine failed.")
            self._send_last_words(Failure("", f"{type(error).__name__}; see the log."))
        return 1

    def _load(self, models: Mapping[str, EngineSettings], serving: bool) -> None:
        # Before any download, which would be in vain if the device is missing.
        self._host = EngineCore.for_models(list(models.values()), serving=serving)
        located = {
            name: (settings, fetch_model(settings.model)) for name, settings in models.items()
        }
        limits = self._host.add_models(located)
        self._loaded = True
        self._send(EngineCoreOutputs(answers=[Answer(messages.LOAD_CALL, limits)]))

    @property
    def _may_step(self) -> bool:
        return self._host.has_work and self._channel.num_unsent_bytes <= _MOST_UNSENT_BYTES

    def _turn(self) -> None:
        self._turns += 1
        if not self._may_step:
            timeout = self._host.maintain()
            self._send(EngineCoreOutputs())
            if not self._may_step:
                self._wait(timeout)
        report = EngineCoreOutputs()
        while batches := self._channel.receive():
            for command in itertools.chain.from_iterable(batches):
                self._obey(command, report)
        if report.answers or report.refused or self._host.lease is not self._sent_lease:
            self._send(report)  # ahead of the step, which may take seconds
            report = EngineCoreOutputs()
        if self._may_step:
            report.outputs = self._host.step()
            self._send(report)

    def _wait(self, timeout: float) -> None:
        events = select.POLLIN | (select.POLLOUT if self._channel.num_unsent_bytes else 0)
        self._poll.register(self._channel.socket, events)
        self._waiting = True
        self._poll.poll(max(0.0, min(timeout, 3600.0)) * 1000)
        self._waiting = False

    def _send(self, report: EngineCoreOutputs) -> None:
        """Adds the lease and statistics where they are due. A report with no news is not sent."""
        if (lease := self._host.lease) is not self._sent_lease:
            report.lease = self._sent_lease = lease
        now = time.monotonic()
        if (
            report.answers
            or report.refused
            or (report.outputs and (now >= self._stats_due or not self._host.has_work))
        ):
            report.stats = self._host.stats()
            self._stats_due = now + STATS_SECONDS
        if report.outputs or report.answers or report.refused or report.lease:
            self._channel.send(report)
        self._channel.flush()

    def _send_last_words(self, failure: Failure) -> None:
        self._channel.send(EngineCoreOutputs(fatal=failure))
        self._channel.socket.settimeout(_LAST_WORDS_SECONDS)
        self._channel.flush()

    def _obey(self, command: Command, report: EngineCoreOutputs) -> None:
        match command:
            case messages.Add(model, request):
                try:
                    self._host.add(model, request)
                except EbbtideError as error:
                    report.refused[request.request_id] = Failure.of(error)
            case messages.Abort(request_id):
                self._host.abort(request_id)
            case messages.AskLease(num_bytes):
                self._host.ask_lease(num_bytes)
            case messages.Call(call_id, action):
                try:
                    report.answers.append(Answer(call_id, self._perform(action)))
                except (EbbtideError, OSError) as error:
                    report.answers.append(Answer(call_id, failure=Failure.of(error)))

    def _perform(self, action: messages.Action) -> object:
        host = self._host
        match action:
            case messages.AddModel(name, wire):
                settings = EngineSettings.from_wire(wire)
                files = fetch_model(settings.model)
                return host.add_model(name, settings, files)
            case messages.SetVocabulary(name, vocabulary, text_version):
                host.set_vocabulary(name, vocabulary, text_version)
            case messages.CheckFiles(name):
                return host.check_files(name)
            case messages.PinFiles():
                host.follows_files = False
            case messages.RemoveModel(name):
                host.remove_model(name)
            case messages.Sleep(level, mode):
                host.sleep(level, mode)
            case messages.WakeUp(tags):
                host.wake_up(tags)
            case messages.SetMemoryLimit(limit):
                return host.set_memory_limit(limit)
            case messages.ResetPrefixCache():
                return host.reset_prefix_cache()
            case messages.StartProfile(prefix):
                host.start_profile(prefix)
            case messages.StopProfile(directory, spans):
                profile = host.stop_profile(directory, (Span(*span) for span in spans))
                return str(profile.path), profile.table
            case messages.ReadStats():
                pass  # they go with every answer
            case _:
                assert_never(action)
        return None
