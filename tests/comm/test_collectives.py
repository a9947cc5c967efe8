"""One contract for every transport. Each rank can work out every other's data, and so the right result."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import outgrow as og
from outgrow import _torch, comm, system
from outgrow.comm.route import Route
from outgrow.errors import InputError
from outgrow.kernels.library import available_isas
from tests.comm.worlds import HAS_SHARED_MEMORY, TRANSPORTS, fresh_world, run_over
from tests.ranks import run

every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
needs_shared_memory = pytest.mark.skipif(not HAS_SHARED_MEMORY, reason="needs the native core and /dev/shm")
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.uint8, torch.bool, torch.complex64]
OPS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def data(seed, numel, dtype=torch.float32):
    generator = torch.Generator().manual_seed(hash(seed) % 2**32)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(numel, generator=generator, dtype=dtype)
    if dtype == torch.bool:
        return torch.rand(numel, generator=generator) < 0.4
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (numel,), generator=generator, dtype=dtype)


def reduced(terms, op="sum"):
    """Left to right, in fp32 for 16-bit values."""
    wide = [term.float() if term.dtype in (torch.float16, torch.bfloat16) else term for term in terms]
    return functools.reduce(OPS[op], wide)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


class Scattered:
    """Flat values cut into views of all sorts, each inside a larger tensor whose other elements must stay zero."""

    def __init__(self, rng, values):
        self.tensors, self._bases = [], []
        edges = [0, *sorted(rng.randint(0, len(values)) for _ in range(rng.randint(0, 3))), len(values)]
        for start, end in itertools.pairwise(edges):
            columns = rng.choice([width for width in (1, 2, 3, 5, 7, 11, 16, 40) if (end - start) % width == 0])
            rows = (end - start) // columns
            shape, view = rng.choice(
                [
                    ((rows + 2, columns), lambda base: base[1:-1]),
                    ((rows, columns + 2), lambda base: base[:, 1:-1]),
                    ((columns + 1, rows), lambda base: base[1:].T),
                    ((rows + 2, columns), lambda base: base[1:-1].conj()),
                ]
            )
            self._bases.append(values.new_zeros(shape))
            self.tensors.append(view(self._bases[-1]).copy_(values[start:end].view(rows, columns)))

    def check(self, want):
        assert_same(torch.cat([tensor.flatten() for tensor in self.tensors]), want)
        for tensor, base in zip(self.tensors, self._bases, strict=True):
            assert base.count_nonzero() == tensor.count_nonzero()


def _random_collectives(rounds):
    common, own = random.Random(0), random.Random(og.rank() + 1)
    for i in range(rounds):
        ranks = common.sample(range(og.world_size()), common.choice([1, *[2, 3, og.world_size()] * 3]))
        dtype = common.choice(DTYPES)
        op = "sum" if dtype.is_complex else common.choice(list(OPS))
        sizes = [[common.choice([0, 1, 7, 130, 1120, 5003]) for _ in ranks] for _ in ranks]
        if og.rank() in ranks:
            _check_each_collective(comm.communicator(ranks), own, i, sizes, dtype, op)


def _check_each_collective(group, rng, seed, sizes, dtype, op):
    me, everyone = group.index, range(group.size)

    def bucket(source, numel):
        return Scattered(rng, data((seed, *source), numel, dtype))

    def blank(numel, dtype=dtype):
        return Scattered(rng, torch.zeros(numel, dtype=dtype))

    before, inbox = comm.bytes_sent(), [blank(sizes[i][me]) for i in everyone]
    group.all_to_all([bucket((me, i), sizes[me][i]).tensors for i in everyone], [b.tensors for b in inbox])
    assert comm.bytes_sent() - before == (sum(sizes[me]) - sizes[me][me]) * dtype.itemsize
    for i in everyone:
        inbox[i].check(data((seed, i, me), sizes[i][me], dtype))

    numels = sizes[0]
    before, pieces = comm.bytes_sent(), [blank(numel) for numel in numels]
    group.all_gather([piece.tensors for piece in pieces], bucket((me,), numels[me]).tensors)
    assert comm.bytes_sent() - before == numels[me] * (group.size - 1) * dtype.itemsize
    for i in everyone:
        pieces[i].check(data((seed, i), numels[i], dtype))

    before, out = comm.bytes_sent(), blank(numels[me])
    group.reduce_scatter([bucket((me, i), numels[i]).tensors for i in everyone], out.tensors, op)
    assert comm.bytes_sent() - before == (sum(numels) - numels[me]) * dtype.itemsize
    out.check(reduced([data((seed, i, me), numels[me], dtype) for i in everyone], op).to(dtype))

    both = bucket((me,), max(numels))
    group.all_reduce(both.tensors, op)
    both.check(reduced([data((seed, i), max(numels), dtype) for i in everyone], op).to(dtype))

    both = bucket((me,), max(numels))
    group.broadcast(both.tensors, group.ranks[-1])
    both.check(data((seed, group.size - 1), max(numels), dtype))


@every_transport
def test_collectives_of_any_group_size_dtype_and_stride(transport):
    run_over(transport, 4, _random_collectives, 40)


@functools.cache
def _gloo_group(ranks, backend):
    """Once a process, since PyTorch keeps a group's name after a test's world has ended."""
    return comm.world.world().process_group(ranks, backend and "gloo")


@contextlib.contextmanager
def gpu_route():
    """The code for NCCL, with gloo under it and host tensors. Yields the count of each of NCCL's calls."""
    transports = comm.world.world().transports
    calls = collections.Counter()

    def counted(owner, name):
        function = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    with (
        mock.patch.object(transports, "_group", _gloo_group),
        mock.patch.object(Route, "uses_nccl", lambda route, device: len(route._ranks) > 1),
        counted(_torch, "all_gather_single"),
        counted(_torch, "reduce_scatter_single"),
        counted(dist, "batch_isend_irecv"),
    ):
        yield calls


def _by_the_gpu_route():
    rng, random_data = random.Random(og.rank()), data

    def summable_data(*args):  # whose sums are exact, in whatever order NCCL adds
        values = random_data(*args)
        return values.mul(64).round() if values.is_floating_point() else values

    with gpu_route() as calls, mock.patch(f"{__name__}.data", summable_data):
        _random_collectives(8)
        cases = itertools.product([(2, 0, 1), (1, 2)], FLOATS[::3], [(5003, 5003, 5003), (2800, 2700, 2688), (1, 1, 1)])
        for seed, (ranks, dtype, numels) in enumerate(cases):
            if og.rank() in ranks:
                sizes = [numels[: len(ranks)]] * len(ranks)
                _check_each_collective(comm.communicator(ranks), rng, seed, sizes, dtype, "sum")
        _reductions()
        _in_place()
        assert len(calls) == 3


def _kinds_of_nccl_calls():
    group, kinds = comm.communicator(), []
    with gpu_route() as calls:
        for numels, dtype in (((9, 9, 8), torch.float32), ((9, 1, 0), torch.float32), ((9, 9, 9), torch.bfloat16)):
            pieces = [torch.ones(numel, dtype=dtype) for numel in numels]
            for collective in (group.all_gather, group.reduce_scatter):
                collective(pieces, pieces[group.index])
                kinds += calls
                calls.clear()
    return kinds


def _launch_order():
    group, values = comm.communicator(), torch.ones(30)
    with gpu_route() as calls:
        group.barrier()
        if og.rank() == 0:
            time.sleep(0.1)
        work = group.all_reduce(values, wait=False)
        assert calls == {"reduce_scatter_single": 1, "all_gather_single": 1}  # ahead of any of the program's own
        work.wait()
    assert (values == 3).all()


on_a_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="the real thing is tested")


@on_a_stand_in
def test_the_gpu_route_on_a_stand_in():
    run_over(TRANSPORTS[-1], 3, _by_the_gpu_route)


@on_a_stand_in
def test_regular_shards_take_nccls_own_collectives():
    gather, scatter, pairs = "all_gather_single", "reduce_scatter_single", "batch_isend_irecv"
    assert run_over("gloo", 3, _kinds_of_nccl_calls) == [[gather, scatter, pairs, pairs, gather, pairs]] * 3


@on_a_stand_in
def test_nccl_is_launched_in_the_order_of_the_program():
    run_over("gloo", 3, _launch_order)


def _diverge_before_nccl():
    group, transports = comm.communicator(), comm.world.world().transports
    with gpu_route(), mock.patch.object(transports, "nccl", side_effect=AssertionError("it would wait for rank 0")):
        for call in (group.all_reduce, lambda values: group.all_reduce(values, "max"), group.all_gather):
            with pytest.raises(og.RankError, match="different collectives"):
                call(torch.ones(2)) if og.rank() else group.barrier()


def test_calls_are_compared_before_nccl_is_set_up():
    run_over("gloo", 2, _diverge_before_nccl)


def _on_gpus():
    group = comm.communicator()
    device = torch.device("cuda", og.rank() % torch.cuda.device_count())
    flat = data(og.rank(), 70001, torch.bfloat16).to(device)
    group.all_reduce(flat, wait=False).wait()
    assert_same(flat.cpu(), reduced([data(rank, 70001, torch.bfloat16) for rank in group.ranks]).bfloat16())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_gpu_tensors(world_size):
    run(world_size, _on_gpus)


def _in_a_forked_child():
    group = comm.communicator()
    if (child := os.fork()) == 0:
        try:
            group.barrier()
        except InputError as error:
            os._exit(7 if "forked child" in str(error) else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_cannot_speak_for_its_rank():
    assert run(2, _in_a_forked_child) == [7, 7]


def _reductions():
    group, me = comm.communicator(), og.rank()
    for dtype, op, wide, numel in itertools.product(FLOATS[:3], OPS, [False, True], [3, 1501]):
        terms = [data(rank, numel * group.size, dtype) for rank in group.ranks]
        terms[0][::5], terms[1][::7], terms[2][::11] = torch.nan, torch.inf, -torch.inf
        start = data(9, numel, torch.float32 if wide else dtype)
        total, out = reduced([term.chunk(group.size)[me] for term in terms], op), start.clone()
        group.reduce_scatter(terms[me].chunk(group.size), out, op, accumulate=True)
        assert_same(out, OPS[op](start.float(), total).to(out.dtype))
    for dtype, big in ((torch.float16, 2048), (torch.bfloat16, 256)):
        value = torch.tensor([big, 1, 1][me], dtype=dtype)
        group.all_reduce(value)
        assert value.item() == big + 2  # in 16 bits, each 1 would be rounded away


@every_transport
def test_reductions_widen_accumulate_and_keep_nan(transport):
    run_over(transport, 3, _reductions)


def _reductions_on(isa):
    with fresh_world(env={"OUTGROW_ISA": isa}):
        _reductions()
        _random_collectives(12)
        return comm.communicator().transports


@needs_shared_memory
@pytest.mark.parametrize("isa", available_isas()[1:])
def test_every_instruction_set_gives_the_same_bits(isa):
    assert run(3, _reductions_on, isa) == [("gloo",) if isa == "torch" else ("shared memory",)] * 3


def _in_place():
    group, me = comm.communicator(), og.rank()
    flat = data(me, 7001)
    parts = flat.chunk(group.size)
    group.reduce_scatter(parts, parts[me])
    group.all_gather(parts)
    assert_same(flat, reduced([data(rank, 7001) for rank in group.ranks]))
    weight = torch.nn.Parameter(torch.full((3, 2), me + 1.0).T)
    group.all_reduce(weight, "max")
    assert (weight == group.size).all() and weight.is_leaf
    with torch.inference_mode():
        count = torch.ones(2)
        group.all_reduce(count)
    assert count.tolist() == [group.size] * 2
    assert group.gather_objects({"text": "é" * me}) == [{"text": "é" * rank} for rank in group.ranks]
    return group.transports, comm.local_world_size(), comm.bytes_sent()


def test_in_place_forms_and_the_choice_of_transport():
    results = {transport: list(zip(*run_over(transport, 3, _in_place), strict=True)) for transport in TRANSPORTS}
    assert len({sent for _, _, sent in results.values()}) == 1
    assert results["gloo"][:2] == [(("gloo",),) * 3, (3, 3, 3)]
    if HAS_SHARED_MEMORY:
        assert results["shared memory"][0] == (("shared memory",),) * 3
        assert results["two hosts"][:2] == [(("shared memory", "gloo"),) * 2 + (("gloo",),), (2, 2, 1)]


def _overlap():
    group, values = comm.communicator(), [torch.full((5000,), float(i)) for i in range(3)]
    if og.rank() == 1:
        dist.barrier()
    started = [group.all_reduce(value, wait=False, tag=f"bucket {i}") for i, value in enumerate(values)]
    if og.rank() == 0:  # rank 1 has not begun, so this line is reached only if the calls did not block
        assert not started[0].done()
        dist.barrier()
    group.barrier()
    assert all(pending.done() for pending in started)
    for i, pending in enumerate(started):
        pending.wait()
        assert (values[i] == 2 * i).all()


def test_collectives_over_the_network_run_in_the_background():
    run_over("gloo", 2, _overlap)


class Storages(TorchFunctionMode):
    """The size of every storage that an operator returns, by address."""

    def __init__(self):
        super().__init__()
        self.nbytes = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.nbytes[storage.data_ptr()] = max(storage.nbytes(), self.nbytes.get(storage.data_ptr(), 0))
        return result


def _largest_temporary():
    group, numel = comm.communicator(), 1 << 16
    pieces, out = [[torch.ones(numel), torch.ones(3)] for _ in group.ranks], torch.ones(numel + 3)
    # A mode sees only its own thread.
    comm.world.world().transports.thread.run = lambda job, **_: job() or comm.Work()
    with Storages() as storages:
        group.all_gather(pieces, out)
        group.reduce_scatter(pieces, out)
        group.all_reduce(pieces[0])
    given = {tensor.data_ptr() for tensor in (out, *itertools.chain(*pieces))}
    assert given & set(storages.nbytes)
    return max((nbytes for address, nbytes in storages.nbytes.items() if address not in given), default=0)


@every_transport
def test_buckets_need_no_temporaries_of_their_size(transport):
    assert max(run_over(transport, 3, _largest_temporary)) <= (0 if transport == "shared memory" else 32768)


def _cpu_time_of_a_wait():
    group = comm.communicator()
    group.barrier()
    if og.rank() == 0:
        time.sleep(0.5)
    before = time.process_time()
    group.barrier()
    return time.process_time() - before


def test_a_waiting_rank_leaves_its_core_to_others():
    assert max(run(2, _cpu_time_of_a_wait)) < 0.1


def _segments():
    comm.communicator().barrier()
    gc.collect()  # else the segment of an earlier test's world may close in mid-listing
    found = {}
    for descriptor in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{descriptor}"
        if os.path.exists(path) and os.readlink(path).startswith("/dev/shm/"):
            found[os.stat(path).st_ino] = os.stat(path)
    assert found and all((s.st_nlink, s.st_mode & 0o777) == (0, 0o600) for s in found.values())
    mapped = comm.world.world().transports.shared._endpoint.segment_bytes * comm.local_world_size()
    assert max(s.st_size for s in found.values()) * og.world_size() == mapped < 4 << 20


@needs_shared_memory
def test_segments_are_small_private_and_nameless():
    run(2, _segments)


def _without_a_mount(folder):
    with fresh_world(env={"OUTGROW_SHM": folder} if og.rank() == 1 else {}):
        value = torch.ones(3)
        comm.communicator().all_reduce(value)
        assert value.tolist() == [3, 3, 3]
        return comm.communicator().transports


@needs_shared_memory
def test_a_rank_with_no_mount_is_reached_by_gloo(tmp_path):
    both = ("shared memory", "gloo")
    assert run(3, _without_a_mount, str(tmp_path / "missing")) == [both, ("gloo",), both]


def test_other_systems_have_no_segments(monkeypatch, tmp_path):
    monkeypatch.setattr(system.platforms, "LINUX", False)
    with pytest.raises(OSError, match="need Linux"):
        system.Segment.create(tmp_path, 4096)
    assert system.host_identity() and system.usable_cores() >= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.all_reduce(torch.ones(2), "mean"), "op='mean'"),
        (lambda g: g.all_reduce([torch.ones(2), torch.ones(2).half()]), "each dtype on its own"),
        (lambda g: g.all_reduce(torch.ones(2, device="meta")), "hold data"),
        (lambda g: g.all_reduce(torch.ones(2).to_sparse()), "dense"),
        (lambda g: g.all_reduce(torch.ones(2, dtype=torch.cfloat), "max"), "complex"),
        (lambda g: g.all_gather([torch.ones(2)] * 2), "one for each"),
        (lambda g: g.all_gather([torch.ones(2)], torch.ones(3)), "room for 8"),
        (lambda g: g.reduce_scatter([torch.ones(2)], torch.ones(3)), "Pass 2 values"),
        (lambda g: g.reduce_scatter([torch.ones(2)], torch.ones(2).half()), "Pass 2 values of torch.float32"),
        (lambda g: g.broadcast(torch.ones(2), 1), "src=1"),
        (lambda g: g.gather_objects(object()), "JSON"),
        (lambda g: comm.communicator((0, 1)), "different ranks of the world"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(comm.communicator())
