"""The store's tier on the emulated GPU."""

import contextlib

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outgrow import devices
from outgrow.errors import BudgetError
from outgrow.layout import Box
from outgrow.memory import Access, DeviceStore, Residency, StoreBlock
from outgrow.memory.device_store import Copies
from outgrow.memory.pool import PAGE_BYTES
from tests.gpu.small import small_margins
from tests.support import emulator

pytestmark = pytest.mark.usefixtures("gpu")
NUMEL = PAGE_BYTES // 4
ACTIONS = st.lists(
    st.tuples(st.sampled_from([*Access, *Access, "release", "hold", "begin"]), st.integers(0, 7), st.booleans()),
    min_size=20,
    max_size=100,
)


@contextlib.contextmanager
def card(**settings):
    with emulator.card(**settings) as gpu, small_margins():
        yield gpu


def allocate(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def store_on(pages, folder=None, cache_pages=None, is_binding=True):
    accelerator = devices.Cuda(torch.device("cuda", 0))
    if not is_binding:  # as on the host, where nothing stops an allocation
        accelerator.limit = lambda limit_bytes: lambda: None
    store = DeviceStore(accelerator, folder)
    store.cache_bytes = None if cache_pages is None else cache_pages * PAGE_BYTES
    store.limit_device(pages * PAGE_BYTES)
    return store


def filled(store, count):
    blocks = [StoreBlock(Box((0,), (NUMEL,)), torch.float32, "weights", key) for key in range(count)]
    for value, block in enumerate(blocks):
        store.fetch(block, Access.REPLACE).fill_(value)
    return blocks


def play(store, actions):
    live, held = {}, None
    for turn, (action, key, on_host) in enumerate(actions * 3):
        if key not in live:
            block = StoreBlock(Box((0,), (key * 400,)), torch.float32, "state", key, fill=key)
            live[key] = block, torch.full((block.numel,), float(key))
        (block, want), fetch = live[key], store.fetch_to_host if on_host else store.fetch
        held = None if held and held[0] is block else held
        if action == "begin" or turn % len(actions) == 0:
            store.begin(action == "begin")
        if action == "release":
            store.release([live.pop(key)[0]])
        elif action is Access.REPLACE:
            fetch(block, action).copy_(want.fill_(turn))
        elif action is Access.UPDATE:
            assert fetch(block, action).add_(1).cpu().equal(want.add_(1))
        else:
            assert fetch(block).cpu().equal(want) and fetch(block).is_cuda != on_host
            held = (block, fetch(block), want) if action == "hold" else held
        assert not held or held[1].cpu().equal(held[2])
    return [block for block, _ in live.values()]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30, derandomize=True, deadline=None)
@given(ACTIONS, st.integers(9, 24), st.none() | st.integers(0, 16), st.sampled_from([0, 0.1, 1]))
def test_any_order_of_use_keeps_the_values_and_the_count(tmp_path, actions, pages, cache_pages, haste):
    with card(haste=haste) as gpu:
        store = store_on(pages, None if cache_pages is None else tmp_path, cache_pages)
        blocks = play(store, actions)
        store.settle()
        assert store.usage(None) == sum(block.nbytes for block in blocks if block.residency is not Residency.BLANK)
        assert store.usage("device") == sum(block.nbytes for block in blocks if block.device_buffer)
        assert cache_pages is None or store.usage("host") <= cache_pages * PAGE_BYTES
        store.release(blocks)
        assert store.usage(None) == gpu.used == 0
        store.close()


def test_the_emulator_shows_a_forgotten_wait_of_the_host(monkeypatch):
    with card(haste=0):
        store = store_on(6)
        monkeypatch.setattr(Copies, "wait_for", lambda *_: None)
        assert store.fetch_to_host(filled(store, 12)[0]).isnan().all()


def test_the_emulator_shows_a_forgotten_wait_of_compute(monkeypatch):
    with card(haste=0):
        store = store_on(6)
        monkeypatch.setattr(Copies, "precede_compute", lambda *_: None)
        with pytest.raises(RuntimeError, match="a wait is missing"):
            filled(store, 12)
        assert emulator.take_faults()


def test_a_known_order_is_prefetched_through_all_three_tiers(tmp_path):
    with card(haste=1) as gpu:
        store = store_on(48, tmp_path, cache_pages=40)
        blocks = filled(store, 120)
        for _ in range(4):
            store.begin("step")
            late, uploaded, downloaded = 0, gpu.uploaded_bytes, gpu.downloaded_bytes
            for value, block in enumerate(blocks):
                for moving in list(store._moving):  # as if compute took time
                    moving.transfer.result()
                late += block.tier != "device"
                assert store.fetch(block)[0] == value
        assert late == 0 and store.usage("disk") > 0 and store.pool.peak_bytes <= 40 * PAGE_BYTES
        # Least-recently-used eviction would upload all 120.
        assert gpu.uploaded_bytes - uploaded <= 90 * PAGE_BYTES and gpu.downloaded_bytes == downloaded
        assert gpu.pageable_bytes == 0


def test_what_the_host_is_about_to_write_is_not_prefetched():
    with card(haste=1):
        store = store_on(24)
        blocks = filled(store, 30)
        for turn in range(1, 4):
            store.begin("step")
            for value, block in enumerate(blocks):
                store.fetch_to_host(block, Access.UPDATE).add_(1)
                assert store.fetch(block)[0] == value + turn


def test_the_cache_gives_way_to_other_tensors_and_the_limit_goes_with_the_store():
    with card() as gpu:
        store = store_on(32)
        blocks = filled(store, 24)
        store.make_compute_room(20 * PAGE_BYTES, "An activation")
        other = allocate(20 * PAGE_BYTES)
        assert [store.fetch(block)[0].item() for block in blocks] == list(range(24))
        with pytest.raises(BudgetError, match=r"Logits takes .* device_memory=128KiB\. Raise it to at least"):
            store.make_compute_room(other.nbytes, "Logits")
        del store
        assert gpu.allowed == gpu.capacity


def test_a_gpu_that_is_smaller_than_the_budget_bounds_the_store():
    with card(capacity=16 * PAGE_BYTES):
        store = store_on(1000)
        blocks = filled(store, 40)
        with pytest.raises(BudgetError, match="the GPU leaves it 64KiB"):
            [store.fetch(block) for block in blocks]


def test_what_broke_the_ceiling_beside_the_cache_fits_without_it():
    with card() as gpu:
        store = store_on(64, is_binding=False)
        budget, blocks = store.device_budget, filled(store, 50)

        def step():
            assert [store.fetch(block)[0].item() for block in blocks] == list(range(50))
            temporary = allocate(30 * PAGE_BYTES)
            budget.measure()
            used = gpu.used
            del temporary
            budget.end_profiling()
            return used

        with pytest.raises(BudgetError):
            step()
        with store.without_cache():
            assert step() <= 32 * PAGE_BYTES
        budget.end_profiling()
        assert 32 * PAGE_BYTES < step() <= 64 * PAGE_BYTES  # a smaller cache is back


def test_a_second_breach_below_the_first_is_still_raised():
    with card():
        store = store_on(64, is_binding=False)
        allocate(200 * PAGE_BYTES)
        with store.without_cache():
            store.device_budget.check_peak()
            _held = allocate(100 * PAGE_BYTES)
            store.device_budget.measure()
            with pytest.raises(BudgetError, match="400KiB"):
                store.device_budget.check_peak()


def test_an_error_in_forward_names_enough_for_backward():
    def step(pages):
        store = store_on(pages)
        store.device_budget.expect("model", (1,))
        try:
            store.make_compute_room(100 * PAGE_BYTES, "An activation")
            _activation = allocate(100 * PAGE_BYTES)
            store.make_compute_room(100 * PAGE_BYTES, "Its gradient")
        finally:
            store.close()

    with card():
        with pytest.raises(BudgetError, match="An activation") as raised:
            step(64)
        step(raised.value.min_memory_bytes // PAGE_BYTES)
