from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from outgrow.llm.data.batches import BatchOrder, MicroBatching
from outgrow.llm.data.corpus import TokenCache
from outgrow.llm.data.examples import IGNORED, Tokens


def of_length(length):
    return Tokens([1] * length, [1] * length)


def epoch(order, number):
    starts = range(number * order.count, (number + 1) * order.count, order.batch_size)
    return [index for taken in starts for index in order.batch_after(taken)]


@given(st.integers(1, 50), st.integers(1, 20), st.integers(1, 4), st.integers(0, 200))
def test_the_steps_that_are_left_end_with_the_last_epoch_from_any_place(count, batch_size, epochs, taken):
    order, taken = BatchOrder(count=count, batch_size=batch_size, seed=None), taken % (epochs * count + 1)
    for _ in range(order.steps_until(epochs, taken)):
        taken += len(order.batch_after(taken))
    assert taken == epochs * count


@given(st.integers(1, 200), st.integers(1, 20), st.integers(0, 5), st.integers(0, 10**6))
def test_each_epoch_takes_every_sequence_once(count, batch_size, seed, number):
    assert sorted(epoch(BatchOrder(count=count, batch_size=batch_size, seed=seed), number)) == list(range(count))
    assert epoch(BatchOrder(count=count, batch_size=batch_size, seed=None), number) == list(range(count))


def test_the_order_depends_on_seed_and_epoch_and_not_on_the_batch_size():
    orders = [epoch(BatchOrder(count=50, batch_size=4, seed=seed), number) for seed in (0, 1) for number in (0, 1)]
    assert len({tuple(order) for order in [*orders, range(50)]}) == 5
    assert epoch(BatchOrder(count=50, batch_size=7, seed=0), 0) == orders[0]


@given(st.lists(st.integers(2, 600), min_size=1, max_size=40), st.integers(1, 8))
def test_micro_batches_hold_every_row_within_their_token_limit(lengths, rows):
    groups = MicroBatching(rows=rows, width=600).split([of_length(length) for length in lengths])
    got = [[len(tokens.input_ids) for tokens in group] for group in groups]
    assert sorted(length for group in got for length in group) == sorted(lengths)
    assert all(len(group) * max(group) <= rows * 600 for group in got)


@given(st.lists(st.integers(2, 600), min_size=1, max_size=20), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_ranks_get_every_row_once_in_equally_many_passes(lengths, rows, ranks, exact):
    batching, batch = MicroBatching(rows=rows, width=600, exact=exact), [of_length(length) for length in lengths]
    hands = batching.deal(batch, ranks)
    dealt = [[tokens for group in hand for tokens in group] for hand in hands]
    assert sorted(id(tokens) for share in dealt for tokens in share) == sorted(map(id, batch))
    assert len(hands) == ranks and len({len(hand) for hand in hands}) == 1
    if exact or ranks == 1:
        assert [group for turn in zip(*hands, strict=True) for group in turn if group] == batching.split(batch)
    else:
        loads = [sum(len(tokens.input_ids) for tokens in share) for share in dealt]
        assert max(loads) - min(loads) <= max(lengths)


ROWS = st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=9), min_size=2, max_size=2)


@given(st.lists(ROWS, min_size=1, max_size=30), st.integers(1, 3), st.integers(1, 2))
def test_packed_micro_batches_hold_every_row_and_no_more_distinct_prefixes_than_their_limit(batch, rows, per_row):
    groups = MicroBatching(rows=rows, width=9, packs=lambda row: row[:per_row]).split(batch)
    assert sorted(id(row) for group in groups for row in group) == sorted(map(id, batch))
    for group in groups:
        prefixes = {tuple(ids[: at + 1]) for row in group for ids in row[:per_row] for at in range(len(ids))}
        assert len(prefixes) <= rows * per_row * 9


def test_rows_with_the_same_prefix_meet():
    batch = [[prompt] * 8 + [own] for own in range(3) for prompt in (7, 8)]
    assert MicroBatching(rows=1, width=11, packs=lambda row: [row]).split(batch) == [batch[::2], batch[1::2]]


def test_short_rows_are_not_padded_to_a_long_one():
    batch = [of_length(length) for length in (20, 500, 22, 21)]
    assert MicroBatching(rows=4, width=500).split(batch) == [[batch[1]], [batch[2], batch[3], batch[0]]]
    assert MicroBatching(rows=3, width=500, exact=True).split(batch) == [batch[:3], batch[3:]]


def test_the_cache_returns_what_it_was_given_and_leaves_no_file(tmp_path):
    sequences = [Tokens([0, 0, 2**31 - 1], [IGNORED, 0, 2**31 - 1]), Tokens([7, 8], [7, IGNORED])]
    with closing(TokenCache.empty(tmp_path)) as cache:
        for tokens in sequences:
            cache.append(tokens)
        cache.flush()
        assert [cache[1], cache[0]] == sequences[::-1] and (cache.longest, cache.targets) == (3, 2)
        assert not list(tmp_path.iterdir())
        assert cache.summary == "2 sequences with checksum 7085e35d"  # as release 0.1 stored it in checkpoints
