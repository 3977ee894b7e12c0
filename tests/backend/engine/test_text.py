import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.backend.engine.rig import EOS, Pieces, Rig, ScriptedRunner


def generate(pieces, script=None, *, skip_special_tokens=True, **stop):
    script = script or list(range(len(pieces)))
    rig = Rig(ScriptedRunner(script), Pieces(pieces))
    request = rig.add([0], len(script), stop=stop, skip_special_tokens=skip_special_tokens)
    rig.run()
    rig.assert_empty()
    return rig.outputs[request]


def texts(outputs):
    return [output.text for output in outputs]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_characters_survive_any_split_and_any_cut(size):
    data = "한국어 𠜎龘 👩‍🚀é".encode()
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    for count in range(1, len(pieces) + 1):
        outputs = generate(pieces[:count])
        assert len(outputs) == count
        assert "".join(texts(outputs)) == data[: count * size].decode(errors="replace")


@pytest.mark.parametrize(
    ("pieces", "stops", "sent", "matched"),
    [
        ("a E|N|D b|c", ["END"], ["a ", "", ""], "END"),
        ("a|xENDy|c", ["END"], ["a", "x"], "END"),
        ("a|a|a|b|c", ["aab"], ["", "", "a", ""], "aab"),
        ("xabcd|e", ["abcd", "bc"], ["xa"], "bc"),
        ("E|N|x|E|N", ["END"], ["", "", "ENx", "", "EN"], None),
    ],
    ids=["spanning", "inside", "self-overlapping", "nested", "nearly"],
)
def test_stop_strings_are_held_back_and_never_leak(pieces, stops, sent, matched):
    outputs = generate([piece.encode() for piece in pieces.split("|")], strings=tuple(stops))
    assert texts(outputs) == sent
    assert (outputs[-1].finish_reason, outputs[-1].stop_reason) == ("stop" if matched else "length", matched)


@given(
    st.lists(st.text("ab한", max_size=3), min_size=1, max_size=12),
    st.lists(st.text("ab한", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_streamed_text_equals_the_whole_text_cut_at_its_first_stop(pieces, stops):
    whole = expected = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(lengths)]
    assert "".join(texts(generate([piece.encode() for piece in pieces], strings=tuple(stops)))) == expected


def test_a_stop_string_can_be_kept():
    assert texts(generate([b"aE", b"NDb", b"c"], strings=("END",), include_stop_text=True)) == ["a", "END"]


def test_eos_ends_the_sample_and_flushes_held_text():
    outputs = generate([b"aE"], [0, EOS, 0], strings=("END",))
    assert texts(outputs) == ["a", "E"]
    assert (outputs[-1].finish_reason, outputs[-1].stop_reason) == ("stop", None)


def test_eos_can_be_ignored_and_shown():
    assert texts(generate([b"a"], [EOS, 0], ignore_eos=True)) == ["", "a"]
    assert texts(generate([b"a"], [EOS, 0], ignore_eos=True, skip_special_tokens=False)) == ["<eos>", "a"]


def test_a_stop_token_is_named_and_left_out():
    outputs = generate([b"a", b"b", b"c"], token_ids=frozenset({1}))
    assert (texts(outputs), outputs[-1].stop_reason) == (["a", ""], 1)
