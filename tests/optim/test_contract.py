"""Every optimizer on every path, against `torch.optim` in float64."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import outgrow as og
from tests.optim.twins import DTYPES, OPTIMIZERS, Twins

pytestmark = pytest.mark.usefixtures("path")
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)


class TestClasses:
    @every_optimizer
    def test_every_mix_of_dtypes(self, kind):
        params = []
        for dtype, grad_dtype in [*itertools.product(DTYPES, DTYPES), (torch.float64, torch.float64)]:
            params.append(torch.randn(7, 43).to(dtype))
            params[-1].grad_dtype = grad_dtype
        Twins(kind, params).run(4)

    @pytest.mark.parametrize(("kind", "dtype"), list(zip(["amsgrad", "nesterov", "adagrad"], DTYPES, strict=True)))
    @pytest.mark.parametrize("bits", [32, 8])
    def test_every_length_stays_inside_its_view(self, kind, dtype, bits):
        arena = torch.randn(131, 133).to(dtype)
        before = arena.clone()
        # With 8 bits only the first step, whose moments have not been rounded yet, is exact.
        Twins(kind, [arena[n, 1 : 1 + n] for n in range(1, 131)], state_bits=bits).run(2 if bits == 32 else 1)
        outside = torch.ones(131, 133, dtype=torch.bool).triu(1)
        outside[:, 0] = True
        assert arena[outside].equal(before[outside])

    @every_optimizer
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_strides_and_odd_shapes(self, kind, dtype):
        arena = torch.randn(9, 12).to(dtype)
        before = arena.clone()
        images = torch.randn(2, 3, 4, 5).to(dtype, memory_format=torch.channels_last)
        others = [torch.randn(shape).to(dtype) for shape in [(), (0,), (3, 0), (5, 7)]]
        Twins(kind, [arena[1:8, ::3], arena[1:8, 1::3], images, *others[:3], others[3].T]).run(3)
        assert arena[:, 2::3].equal(before[:, 2::3]) and arena[::8].equal(before[::8])

    @every_optimizer
    def test_clipping(self, kind):
        Twins(kind, [torch.randn(300).to(dtype) for dtype in DTYPES], max_grad_norm=2.0).run(3)

    @every_optimizer
    def test_a_parameter_with_a_gradient_now_and_then_has_its_own_step_count(self, kind):
        twins = Twins(kind, [torch.randn(20) for _ in range(4)])
        for having in ([0], [0, 1], [0, 1], [0, 2], [], [0, 1, 2], [0, 1, 2], [1]):
            twins.step(having)

    @pytest.mark.parametrize("kind", ["adamw", "momentum"])
    def test_a_tensor_longer_than_a_threads_share(self, kind):
        Twins(kind, [torch.randn(270_001).bfloat16(), torch.randn(3)]).run(2)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_updates_below_the_16_bit_resolution_add_up(self, dtype):
        param = torch.ones(40, dtype=dtype)
        param.grad = torch.ones_like(param)
        optimizer = og.optim.SGD([param], lr=2**-14)
        for _ in range(64):
            optimizer.step()
        assert param.tolist() == [1 - 2**-8] * 40

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_an_edit_to_a_16_bit_weight_reaches_its_master(self, dtype):
        param = torch.randn(99).to(dtype)
        param.grad = torch.randn_like(param)
        optimizer = og.optim.SGD([param], lr=0.01)
        optimizer.step()
        untouched = optimizer.state_dict()["state"][0]["master"][66:].clone()
        param.data[:33], param.data[33:66] = 0, 5
        param.grad.zero_()
        optimizer.step()
        assert param[:66].tolist() == [0] * 33 + [5] * 33
        assert optimizer.state_dict()["state"][0]["master"][66:].equal(untouched)

    def test_an_infinite_weight_stays_infinite(self):
        param = torch.tensor([-torch.inf, 1.0])
        param.grad = torch.tensor([0.0, 1.0])
        og.optim.Adam([param], lr=0.5).step()
        assert_close(param, torch.tensor([-torch.inf, 0.5]))


class TestKernels:
    @pytest.mark.parametrize("decoupled", [False, True])
    @pytest.mark.parametrize("mastered", [False, True])
    def test_adam_with_rates_and_steps_per_tensor(self, decoupled, mastered):
        mixes = list(itertools.product(DTYPES, DTYPES))
        params = [torch.rand(1023).to(dtype) for dtype, _ in mixes]
        grads = [(torch.rand(1023) * 24).to(dtype) for _, dtype in mixes]
        ms, vs, tops = ([torch.rand(1023) for _ in mixes] for _ in range(3))
        masters = [param.float() + 1e-5 for param in params] if mastered else None
        rates, steps = [0.02 * (i + 1) for i in range(9)], list(range(1, 10))

        wants = [start.double() for start in masters or params]
        groups = [{"params": [want], "lr": lr} for want, lr in zip(wants, rates, strict=True)]
        oracle = torch.optim.Adam(groups, weight_decay=0.5, amsgrad=True, decoupled_weight_decay=decoupled)
        for want, grad, step, *moments in zip(wants, grads, steps, ms, vs, tops, strict=True):
            want.grad = grad.double() / 24
            state = dict(zip(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], (m.double() for m in moments), strict=True))
            oracle.state[want] = {"step": torch.tensor(step - 1.0), **state}
        oracle.step()

        before = [grad.clone() for grad in grads]
        options = {"weight_decay": 0.5, "decoupled": decoupled, "grad_scale": torch.tensor([24.0]).half()}
        og.optim.adam_(params, grads, ms, vs, lr=rates, step=steps, masters=masters, max_exp_avg_sqs=tops, **options)
        assert_close(grads, before, rtol=0, atol=0)
        assert_close(params, [want.to(param.dtype) for want, param in zip(wants, params, strict=True)])
        for name, got in [("exp_avg", ms), ("exp_avg_sq", vs), ("max_exp_avg_sq", tops)]:
            assert_close(got, [oracle.state[want][name].float() for want in wants])
        if mastered:
            assert_close(masters, [want.float() for want in wants])
            assert all(param.equal(master.to(param.dtype)) for param, master in zip(params, masters, strict=True))

    def test_beta_powers_replace_the_step_and_advance(self):
        ours, theirs, grads = ([torch.ones(5), torch.ones(9)] for _ in range(3))
        moments = [[torch.zeros_like(param) for param in ours] for _ in range(4)]
        powers = [(torch.tensor([0.8**t]), torch.tensor(0.9**t, dtype=torch.float64)) for t in (1, 4)]
        for t in range(3):
            og.optim.adam_(ours, grads, *moments[:2], lr=0.1, betas=(0.8, 0.9), beta_powers=powers)
            og.optim.adam_(theirs, grads, *moments[2:], lr=0.1, betas=(0.8, 0.9), step=torch.tensor([1, 4]) + t)
        assert_close(ours, theirs)
        assert [float(power) for power in powers[1]] == pytest.approx([0.8**7, 0.9**7])

    def test_adam_without_bias_correction(self):
        param, grad = torch.ones(5), torch.randn(5)
        og.optim.adam_([param], [grad], [torch.zeros(5)], [torch.zeros(5)], lr=0.1, bias_correction=False)
        assert_close(param, 1 - 0.1 * 0.1 * grad / ((0.001 * grad**2).sqrt() + 1e-8))

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_adagrad_on_strided_state(self, dtype):
        param, grad, arena = torch.randn(6, 7).to(dtype), torch.randn(7, 6).to(dtype).T, torch.rand(6, 14)
        master, before, want = param.float().clone(), arena.clone(), param.double()
        want.grad = grad.double() / 4
        oracle = torch.optim.Adagrad([want], lr=0.2, weight_decay=0.3)
        oracle.state[want]["sum"] = arena[:, ::2].double()
        oracle.step()
        og.optim.adagrad_([param], [grad], [arena[:, ::2]], lr=0.2, weight_decay=0.3, grad_scale=4, masters=[master])
        assert_close([master, arena[:, ::2]], [want.float(), oracle.state[want]["sum"].float()])
        assert param.equal(master.to(dtype)) and arena[:, 1::2].equal(before[:, 1::2])
