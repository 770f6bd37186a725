"""Gradients that are easy to lose silently: each must be what one process gives, or raise."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # each forked worker would otherwise spend seconds on importing it
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc
from torch.utils.checkpoint import checkpoint

import farcall
from harness import DEADLINE, echo
from training.comparing import check_against_local, gradients_of, here, on_w1


class Tagged(torch.Tensor):
    pass


def leaf_of(sent):
    return sent.weight if isinstance(sent, torch.nn.Module) else sent


def scale(sent, factor):
    return (leaf_of(sent) * factor).as_subclass(torch.Tensor)


SENT = {
    "tensor": lambda: torch.ones(2, requires_grad=True),
    "Parameter": lambda: torch.nn.Parameter(torch.ones(2)),
    "subclass": lambda: torch.ones(2).as_subclass(Tagged).requires_grad_(),
    "module": lambda: torch.nn.Linear(2, 1, bias=False),
}


@pytest.mark.parametrize("make", SENT.values(), ids=SENT)
def test_gradients_flow_back_to_whatever_was_sent(caller, make):
    @caller.do
    def _():
        sent = make()
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [rpc.rpc_sync("w1", scale, (sent, 3)).sum()])
            assert dist_autograd.get_gradients(context)[leaf_of(sent)].flatten().tolist() == [3, 3]


@pytest.mark.parametrize("unused_calls", [0, 1])
def test_a_call_that_stays_out_of_the_loss_does_not_change_the_gradients(caller, unused_calls):
    @caller.do
    def _():
        x = torch.ones(2, requires_grad=True)
        with dist_autograd.context() as context:
            loss = rpc.rpc_sync("w1", scale, (x, 4)).sum()
            for _ in range(unused_calls):
                rpc.rpc_sync("w1", scale, (x, 9))
            dist_autograd.backward(context, [loss])
            assert dist_autograd.get_gradients(context)[x].tolist() == [4, 4]


def test_the_engine_still_obeys_the_private_sequence_number():
    order, x = [], torch.ones(1, requires_grad=True)
    older, newer = x * 2, x * 3
    older.grad_fn._set_sequence_nr(1)
    newer.grad_fn._set_sequence_nr(0)
    older.grad_fn.register_prehook(lambda _: order.append("older"))
    newer.grad_fn.register_prehook(lambda _: order.append("newer"))
    torch.autograd.backward([older, newer])
    assert order == ["older", "newer"]


def test_the_first_node_of_a_thread_does_not_wait_behind_a_gate(caller):
    @caller.do
    def _():
        def in_a_new_thread():
            with dist_autograd.context() as context:
                x = torch.ones(1, requires_grad=True)
                y = on_w1(torch.neg, x) * 2
                y.grad_fn._set_sequence_nr(0)
                dist_autograd.backward(context, [y.sum()])
                return dist_autograd.get_gradients(context)[x].item()

        with ThreadPoolExecutor() as threads:
            assert threads.submit(in_a_new_thread).result() == -2


def test_no_grad_reaches_the_callee_and_ends_with_the_call(caller):
    @caller.do
    def _():
        x = torch.ones(2, requires_grad=True)
        with dist_autograd.context() as context:
            with torch.no_grad():
                assert not on_w1(torch.is_grad_enabled)
                constant = on_w1(torch.mul, x, 5)
            assert not constant.requires_grad
            dist_autograd.backward(context, [on_w1(torch.mul, x, constant).sum()])
            assert dist_autograd.get_gradients(context)[x].tolist() == [5, 5]


def test_a_result_that_is_awaited_without_grad_still_has_its_graph(caller):
    @caller.do
    def _():
        x = torch.ones(2, requires_grad=True)

        def forward():
            future = rpc.rpc_async("w1", torch.mul, (x, 3))
            with torch.no_grad():
                return future.wait()

        assert gradients_of(forward)[x].tolist() == [3, 3]


def look_up(table, rows):
    return torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True)


def test_sparse_gradients_stay_sparse_and_add_up_with_dense_ones(caller):
    @caller.do
    def _():
        a, b = (torch.nn.Parameter(torch.randn(5, 2)) for _ in range(2))
        sparse = torch.eye(2).to_sparse().requires_grad_()

        def forward(call):
            rows = call(look_up, a, [1, 3]) + call(look_up, a, [3, 3]) + call(look_up, b, [0, 1]) * b.sum()
            return call(torch.sparse.mm, sparse, rows)

        check_against_local(forward, [a, b, sparse])


def test_a_change_in_place_after_sending_or_receiving_is_followed(caller):
    @caller.do
    def _():
        x = torch.randn(3, requires_grad=True)

        def forward(call):
            sent = x * 2
            received = call(torch.mul, sent, 3)
            return sent.mul_(5) + received.relu_()

        check_against_local(forward, [x])


def test_complex_and_mixed_precision_gradients_come_back(caller):
    @caller.do
    def _():
        z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
        half = torch.randn(3, dtype=torch.bfloat16, requires_grad=True)
        check_against_local(lambda call: call(torch.mul, z.conj(), half).imag * call(torch.conj, z).real, [z, half])


def test_passes_in_one_context_add_up_and_leave_earlier_results_alone(caller):
    @caller.do
    def _():
        x, hooked = (torch.ones(1, requires_grad=True) for _ in range(2))
        hooked.register_post_accumulate_grad_hook(lambda _: None)
        with dist_autograd.context() as context:
            loss = on_w1(torch.mul, x * 3, hooked).sum()
            seen = []
            for retain_graph in (True, True, False):
                dist_autograd.backward(context, [loss], retain_graph=retain_graph)
                seen.append(dist_autograd.get_gradients(context))
        assert [(found[x].item(), found[hooked].item()) for found in seen] == [(3, 3), (6, 6), (9, 9)]


def test_a_leaf_that_is_frozen_before_the_pass_gets_nothing(caller):
    @caller.do
    def _():
        x, frozen = (torch.ones(1, requires_grad=True) for _ in range(2))

        def forward():
            y = on_w1(torch.mul, x, frozen)
            frozen.requires_grad_(False)
            return y

        assert [id(leaf) for leaf in gradients_of(forward)] == [id(x)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_between_calls_get_their_gradients(caller, reentrant):
    @caller.do
    def _():
        layer, x = torch.nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)

        def twice(y):
            return checkpoint(layer, layer(y).tanh(), use_reentrant=reentrant)

        def forward(call):
            y = checkpoint(twice, call(torch.sin, x), use_reentrant=reentrant)
            return call(lambda y: checkpoint(torch.cos, y, use_reentrant=reentrant), y)

        check_against_local(forward, [x, *layer.parameters()])


def test_a_call_works_inside_a_checkpoint_unless_that_is_reentrant(caller):
    @caller.do
    def _():
        x, w = (torch.randn(3, requires_grad=True) for _ in range(2))

        def forward(call, reentrant=False):
            return checkpoint(lambda y: call(torch.sin, y * w) * w, x, use_reentrant=reentrant)

        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            gradients_of(lambda: forward(on_w1, reentrant=True))
        check_against_local(forward, [x, w])


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(gradient)
        return None, x.grad


def test_a_function_that_runs_a_backward_pass_of_its_own_feeds_the_context(caller):
    @caller.do
    def _():
        layer, x = torch.nn.Linear(3, 3), torch.randn(3, requires_grad=True)
        check_against_local(lambda call: Recomputed.apply(layer, call(torch.sin, x)), [x, *layer.parameters()])


def test_a_post_accumulate_hook_sees_the_whole_gradient_once_and_may_change_it(caller):
    @caller.do
    def _():
        x, seen = torch.ones(1, requires_grad=True), []
        x.grad = torch.tensor([100.0])

        def halve(leaf):
            seen.append(leaf.grad.item())
            leaf.grad /= 2

        x.register_post_accumulate_grad_hook(halve)
        found = gradients_of(lambda: on_w1(torch.mul, x, 2) + on_w1(torch.mul, x, 4))
        assert (seen, found[x].item(), x.grad.item()) == ([6], 3, 100)


hooked = torch.ones(1, requires_grad=True)
hooked.register_post_accumulate_grad_hook(lambda _: None)


def times_hooked(x):
    return x * hooked


def train_hooked_leaves(other, factor):
    for _ in range(100):
        found = gradients_of(lambda: rpc.rpc_sync(other, times_hooked, (hooked * factor,)))
        assert found[hooked].item() == factor


def test_passes_that_cross_on_leaves_with_post_accumulate_hooks_do_not_deadlock(cluster):
    first, second = cluster.group(2, rpc_timeout=0)
    first.start(train_hooked_leaves, "w1", 2)
    second.start(train_hooked_leaves, "w0", 3)
    first.result()
    second.result()


def test_concurrent_contexts_on_one_parameter_keep_their_gradients_apart(caller):
    @caller.do
    def _():
        shared, together = torch.nn.Parameter(torch.ones(1)), threading.Barrier(6, timeout=DEADLINE)

        def train(factor):
            def forward():
                y = on_w1(torch.mul, shared, factor)
                together.wait()
                return y

            return gradients_of(forward)[shared].item()

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(train, range(6))) == list(range(6))
        assert shared.grad is None


def parameter_references(module):
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def test_a_module_shipped_inside_a_context_trains_on_its_owner(caller):
    @caller.do
    def _():
        model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
        twin = copy.deepcopy(model)
        local, shipped = torch.optim.SGD(twin.parameters(), lr=0.1), None
        for step in range(3):
            local.zero_grad()
            twin(x).square().sum().backward()
            local.step()
            with dist_autograd.context() as context:
                if shipped is None:
                    shipped = rpc.remote("w1", echo, (model,))
                    references = on_w1(parameter_references, shipped)
                    optimizer = farcall.optim.DistributedOptimizer(torch.optim.SGD, references, lr=0.1)
                dist_autograd.backward(context, [shipped.rpc_sync().forward(x).square().sum()])
                optimizer.step(context)
                assert (model.weight in dist_autograd.get_gradients(context)) == (step == 0)
        torch.testing.assert_close(shipped.to_here().state_dict(), twin.state_dict())


async def double_on_w0(x):
    return await rpc.rpc_async("w0", torch.mul, (x, 2))


async def gather_doubles(x):
    return sum(await asyncio.gather(double_on_w0(x), double_on_w0(x)))


def test_gradients_flow_through_async_handlers_and_the_tasks_that_they_start(caller):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)
        assert gradients_of(lambda: on_w1(gather_doubles, x))[x].item() == 4


@pytest.mark.parametrize("make", SENT.values(), ids=SENT)
def test_gradients_flow_back_to_tensors_that_another_pickler_sends(caller, make):
    @caller.do
    def _():
        sent = make()
        leaf_of(sent).share_memory_()
        with farcall.rpc.use_pickler(farcall.rpc.SharedMemoryPickler()):
            assert gradients_of(lambda: on_w1(scale, sent, 3))[leaf_of(sent)].flatten().tolist() == [3, 3]


def test_gradients_flow_back_to_a_torchscript_module_that_was_sent(caller):
    @caller.do
    def _():
        layer, x = torch.nn.Linear(2, 2), torch.randn(2)
        scripted = torch.jit._recursive.create_script_module(layer, torch.jit._recursive.infer_methods_to_compile)
        check_against_local(lambda call: call(here, scripted, x), list(scripted.parameters()))


def test_a_call_by_name_refuses_to_lose_a_gradient(caller):
    @caller.do
    def _():
        farcall.rpc.expose(echo)
        with dist_autograd.context(), pytest.raises(RuntimeError, match="no gradient"):
            rpc.rpc_sync("w0", "echo", (torch.ones(1, requires_grad=True),))


def test_a_reference_starts_a_pass_on_its_owner(caller):
    @caller.do
    def _():
        x = torch.ones(2, requires_grad=True)
        with dist_autograd.context() as context:
            rpc.remote("w1", torch.dot, (x, x)).backward(context)
            assert dist_autograd.get_gradients(context)[x].tolist() == [2, 2]


def weigh(*tensors):
    return sum(leaf_of(tensor).to_dense() * (index + 1) for index, tensor in enumerate(tensors))


def test_tensors_of_several_kinds_in_one_message_each_get_their_own_gradient(caller):
    @caller.do
    def _():
        leaves = [
            torch.ones(2, requires_grad=True),
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2, requires_grad=True),
        ]
        check_against_local(lambda call: call(weigh, leaves[0], torch.ones(2), leaves[1], leaves[2], leaves[0]), leaves)


@pytest.mark.parametrize("number", [0, 1])
def test_a_lone_message_is_waited_for_only_when_nothing_else_can_run(caller, number):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)

        def forward(call):
            y = call(torch.neg, x) * 2
            y.grad_fn._set_sequence_nr(number)
            return y + x

        check_against_local(forward, [x])


def test_a_local_pass_to_named_inputs_raises_rather_than_leave_out_a_call(caller):
    @caller.do
    def _():
        x, weight = torch.ones(1, requires_grad=True), torch.full((1,), 3.0, requires_grad=True)
        with dist_autograd.context():
            result = on_w1(torch.square, x * 2)
            loss = result * weight + x
            with pytest.raises(RuntimeError, match="goes through another worker"):
                torch.autograd.grad(loss, x)
            with pytest.raises(RuntimeError, match="goes through another worker"):
                loss.backward(inputs=[weight, x])
            assert [part.item() for part in torch.autograd.grad(loss, [weight, result])] == [4, 3]


def test_a_local_pass_tells_what_was_sent_from_what_lies_beside_it(caller):
    @caller.do
    def _():
        sent, kept = torch.ones(2, requires_grad=True).chunk(2)
        sparse, weight = torch.eye(2).to_sparse().requires_grad_(), torch.nn.Parameter(torch.ones(1))
        with dist_autograd.context():
            loss = on_w1(torch.neg, sent) + kept * 5 + torch.sparse.sum(sparse)
            found = torch.autograd.grad(loss, [kept, sparse])
            assert found[0] == 5 and found[1].to_dense().equal(torch.eye(2))
            with pytest.raises(RuntimeError, match="goes through another worker"):
                torch.autograd.grad(on_w1(echo, weight) + weight, weight)


def test_a_parameter_with_two_accumulators_gets_the_gradient_of_both(caller):
    @caller.do
    def _():
        layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1)

        def forward():
            first = layer(x)
            layer.double().float()
            return on_w1(torch.add, first, layer(10 * x))

        assert gradients_of(forward)[layer.weight] == 11 and layer.weight.grad is None


def test_backward_takes_torchs_keywords_and_any_iterable(caller):
    @caller.do
    def _():
        x = torch.ones(1, requires_grad=True)
        with dist_autograd.context() as context:
            dist_autograd.backward(contextId=context, roots={"loss": on_w1(torch.neg, x)}.values())
            assert dist_autograd.get_gradients(context)[x] == -1


def test_a_leaf_can_be_sent_while_another_thread_computes_with_it(caller):
    @caller.do
    def _():
        weight, done = torch.nn.Parameter(torch.ones(2)), threading.Event()

        def compute():
            while not done.is_set():
                weight.sum()

        with ThreadPoolExecutor() as threads:
            threads.submit(compute)
            try:
                for _ in range(300):
                    assert gradients_of(lambda: on_w1(torch.neg, weight))[weight].tolist() == [-1, -1]
            finally:
                done.set()
