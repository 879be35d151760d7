"""Starting this node's ranks, through torch's elastic launcher."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import DictConfig

from hookreg._internal import torch_internals
from hookreg._internal.files import replacing
from hookreg._internal.signals import ending_signals, handled_signals
from hookreg.config.recording import as_written, keep_record
from hookreg.config.settings import mirror_url, run_folder
from hookreg.config.validation import Config
from hookreg.core.config_record import ConfigRecord
from hookreg.core.errors import ConfigError
from hookreg.distributed.group import DistributedConfig

# The ranks get this process's import path.
_RANK_PROGRAM = (
    "import json, sys; sys.path[:] = sys.argv[2:]; "
    "from hookreg.cli import run_as_rank; run_as_rank(*json.loads(sys.argv[1]))"
)
# The values that the config's record lacks. A file of them would outlive a kill.
_HIDDEN = "HOOKREG_HIDDEN_VALUES"


class RanksEnded(Exception):
    """The ranks ended with this exit status. Unlike SystemExit, this lets a sweep go on."""


def launch_ranks(config: Config, command: Sequence[str] = ()) -> int:
    """Start the ranks, to run `command` or else train on `config`, and return the exit status."""
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    nodes = config[DistributedConfig].NUM_NODES
    per_node = config[DistributedConfig].NUM_PROC_PER_NODE
    address = config[DistributedConfig].RENDEZVOUS or ""
    if nodes > 1 and not address:
        raise ConfigError("DISTRIBUTED.RENDEZVOUS is required for several nodes. Give HOST:PORT.")
    folder = run_folder(config)
    places = {"DIR": folder and str(folder), "MIRROR": mirror_url(config, folder)}
    tree = config.tree | {"CHECKPOINT": config.tree["CHECKPOINT"] | places}
    threads = max(len(os.sched_getaffinity(0)) // per_node, 1) if sys.platform == "linux" else 1
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    job = LaunchConfig(
        min_nodes=nodes,
        max_nodes=nodes,
        nproc_per_node=per_node,
        run_id="hookreg" if nodes > 1 else uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint=address if nodes > 1 else "127.0.0.1:0",
        local_addr="127.0.0.1" if nodes == 1 or address.startswith("127.") else None,
        max_restarts=0,
    )
    own_handlers, received = handled_signals(), None
    forwarded = torch_internals.forward_signals(job, {*ending_signals(), *own_handlers})
    handlers = {number: signal.getsignal(number) for number in forwarded}
    # The ranks say why they end. The launcher would only add that they did.
    logging.disable(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "config.pt")
            hidden = _hidden(tree, config.record.config)
            with replacing(path) as file:
                torch.save(config.record.entries(), file)
            os.environ[_HIDDEN] = yaml.safe_dump(hidden)
            arguments = json.dumps([str(path), command])
            elastic_launch(job, sys.executable)("-u", "-c", _RANK_PROGRAM, arguments, *sys.path)
    except ChildFailedError as error:
        return _job_status({rank: failure.exitcode for rank, failure in error.failures.items()})
    except SignalException as error:
        received = error.sigval
        return 128 + received
    except ValueError as error:
        raise ConfigError(f"DISTRIBUTED.RENDEZVOUS: {error}") from error
    except (RendezvousError, DistError) as error:
        print(f"The node at {address} is lost, or never came: {error}", file=sys.stderr)
        return 1
    finally:
        os.environ.pop(_HIDDEN, None)
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received in own_handlers:  # now that the ranks have saved
            own_handlers[received](received, None)
    return 0


def _hidden(tree: dict[Any, Any], recorded: Any) -> dict[Any, Any]:
    """Return the branches of a config that differ from its record."""
    return {
        key: _hidden(x, recorded[key]) if isinstance(recorded[key], dict) else x
        for key, x in tree.items()
        if repr(x) != repr(recorded[key])
    }


def _merged(recorded: Any, hidden: Any) -> Any:
    if not isinstance(recorded, dict):
        return hidden
    return recorded | {key: _merged(recorded[key], x) for key, x in hidden.items()}


def config_of_rank(path: str) -> DictConfig:
    """Return the config that `launch_ranks` has left for this process."""
    record = ConfigRecord.of(torch.load(path, weights_only=True))
    hidden = yaml.safe_load(os.environ.pop(_HIDDEN))
    cfg = DictConfig(as_written(ConfigRecord(_merged(record.config, hidden))))
    keep_record(cfg, record)
    return cfg


def _job_status(statuses: dict[int, int]) -> int:
    """Return the ranks' highest exit status, since a rank that only lost the others exits 1."""
    for rank, status in statuses.items():
        if status < 0 and status != -signal.SIGTERM:
            print(f"Rank {rank} was killed by {signal.Signals(-status).name}.", file=sys.stderr)
    return max((status for status in statuses.values() if status > 0), default=1)
