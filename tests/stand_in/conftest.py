import backend
import pytest
import torch
from torch.testing._internal.distributed.fake_pg import _create_fake_pg

COUNTERS = backend.install()


@pytest.fixture(autouse=True)
def device():
    yield COUNTERS
    COUNTERS.limit = 2**62
    torch.accelerator.set_device_index(0)


@pytest.fixture(params=[1, 4], ids=["one rank", "one of four"])
def ranks(request):
    """The fake group's other ranks never run: a gather gives copies of this one's part."""
    if request.param == 1:
        yield 1
        return
    torch.distributed.Backend.register_backend(
        "fake", _create_fake_pg, extended_api=True, devices=["cpu", backend.NAME]
    )
    torch.distributed.init_process_group(
        "fake", rank=0, world_size=4, store=torch.distributed.HashStore()
    )
    yield 4
    torch.distributed.destroy_process_group()
