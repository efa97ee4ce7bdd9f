"""Where episodes end, with tokenizers whose tokens do not line up with the stop strings."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from llm_rl.records import Prompt
from llm_rl.sampling.open_group import OpenGroup
from llm_rl.sampling.protocol import Request
from llm_rl.sampling.stopping import StopRule

END = 0
# As in SentencePiece, "▁" is a space that is dropped at the start of a text, and "é" and "€" fall back to bytes.
PIECES = ["</s>", "a", "b", "ab", "▁", "▁a", "</", "a>", ">b", "<0xC3>", "<0xA9>", "<0xE2>", "<0x82>", "<0xAC>"]
ID = {piece: index for index, piece in enumerate(PIECES)}
BEYOND = len(PIECES)  # an id that the model has and the tokenizer lacks
CHARACTERS = [[index] for index in (*range(1, 9), BEYOND)] + [[9, 10], [11, 12, 13]]


@cache
def tokenizer():
    core = Tokenizer(models.WordLevel(ID, unk_token="a"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def open_group(*stop, max_new_tokens=100, count=1):
    request = Request(Prompt("", [ID["a"]]), count, max_new_tokens, 1.0, seed=0, stop=stop)
    return OpenGroup(request, StopRule(frozenset([END]), tokenizer()))


@pytest.mark.parametrize(
    ("pieces", "stop", "kept", "reason"),
    [
        (["b", "</", "a", ">b", "a"], "</a>", 4, "stop_string"),  # it ends inside a token
        (["b", "▁a", "b"], " ", 2, "stop_string"),
        (["b", "<0xC3>", "<0xA9>", "b"], "bé", 3, "stop_string"),
        (["b", "b", "b", "b", "ab"], "ab", 5, "stop_string"),  # at the limit, and the prompt's "a" does not count
        (["b", "</s>", "a"], "</s>", 2, "end_token"),
        (["b", "b", "b", "b", "b", "a"], "a", 5, "length"),
    ],
)
def test_an_episode_ends_with_the_token_that_completes_the_string(pieces, stop, kept, reason):
    group = open_group(stop, max_new_tokens=5)
    token_ids = [ID[piece] for piece in pieces]
    assert group.extend(0, token_ids, [-1.0] * len(token_ids), version=0)
    (episode,) = group.result().episodes
    assert (episode.token_ids, episode.logprobs, episode.stop_reason) == (token_ids[:kept], [-1.0] * kept, reason)


@given(st.lists(st.sampled_from(CHARACTERS), min_size=1, max_size=30), st.data())
def test_it_stops_where_decoding_the_whole_reply_after_each_token_would(characters, data):
    token_ids = [token for character in characters for token in character]
    texts = [tokenizer().decode(token_ids[:length]) for length in range(1, len(token_ids) + 1)]
    start = data.draw(st.integers(0, len(texts[-1])))
    stop = [texts[-1][start : start + data.draw(st.integers(1, 6))] or "absent", "ba>"]
    expected = next((n for n, text in enumerate(texts, start=1) if any(string in text for string in stop)), None)
    group = open_group(*stop)
    has_ended = group.extend(0, token_ids, [], version=0)
    assert (len(group.episodes[0].token_ids) if has_ended else None) == expected


def test_a_string_is_found_across_a_suspension_and_the_oldest_version_is_kept():
    first = open_group("</a>", count=2)
    first.extend(0, [END], [-1.0], version=3)
    first.extend(1, [ID["</"]], [-2.0], version=3)
    remainder = first.remainder()
    second = OpenGroup(remainder, StopRule(frozenset([END]), tokenizer()))
    assert (second.unfinished, second.context(1), second.tokens_left(1)) == ([1], [ID["a"], ID["</"]], 99)
    second.extend(1, [ID["a>"]], [-3.0], version=4)
    group = second.result()
    assert [(e.logprobs, e.stop_reason) for e in group.episodes] == [
        ([-1.0], "end_token"),
        ([-2.0, -3.0], "stop_string"),
    ]
    assert group.weight_version == 3
    assert remainder.started[1].token_ids == [ID["</"]]  # the request itself is unchanged
