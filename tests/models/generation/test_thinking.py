"""Models that think, through both benchmarks: their thinking is never graded, and has room."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from steelyard import SteelyardError, humanlike, robustness
from steelyard.models.generation import Endpoint, LocalModel, Request, Response, generate, thinking
from tests.support import quiz, talkers
from tests.support.endpoint import Answer, completion, error, prompt_of, serve_chat

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

CASES = Path(__file__).parents[2] / "cases"
FRUIT = {"question": "Which is a fruit?", "options": ["Oak", "Iron", "Pear"], "answer": "C"}
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
FINAL = "<|channel|>final<|message|>"
EIGHT = {"completion_tokens_details": {"reasoning_tokens": 8}}
E1 = {"experiments": "E1", "limit": 1, "samples": 4, "progress": False}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.json").write_text(json.dumps(["{question}{options}"]))


def cases(name):
    return json.loads((CASES / name).read_text())


def local(*arguments, **options):
    module, tokenizer = talkers.reciter(*arguments, **options)
    return LocalModel(module, tokenizer=tokenizer)


def score(model, rows, **options):
    data = quiz.write(Path("questions.jsonl"), rows)
    options = {"templates": "one.json"} | options if "options" in rows[0] else options
    return quiz.run(model, data, **{"tasks": "prompt", "out": "run"} | options)


def accuracy(result):
    return next(one.value for name, one in result.scores.items() if name.endswith("/accuracy"))


def counts(result):
    """Of Round, Spiky and Other."""
    cells = result.details["experiments"]["E1"]["cells"]
    return [sum(column) for column in zip(*(cell["model"] for cell in cells), strict=True)]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>", "</think>"),
        ("", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>analysis<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        ("analysis", "assistantfinal"),
    ],
)
def test_every_reader_knows_the_marks(opening, closing):
    thought = f"{opening}Spiky. The best answer is A. \\boxed{{1}}"
    word = {"word": "bouba"}
    assert robustness.read_choice(f"{thought}{closing}C", 3) == "C"
    assert humanlike.code_reply("E1", word, f"{thought}{closing}Round") == "Round"
    assert Response(f"{thought}{closing}C").thinking == thought.removeprefix(opening)
    if opening:
        assert Response(thought, "length").thinking == thought.removeprefix(opening)
        assert not robustness.grade_math(thought, "1")
        assert humanlike.code_reply("E1", word, thought) == "Other"


@pytest.mark.parametrize("text", ["analysis", "Analysis: B", "[Reasoning] B", "a <b> think"])
def test_ordinary_words_are_no_marks(text):
    assert thinking.after_thinking(text) == text


@pytest.mark.parametrize(
    ("ending", "opens"),
    [
        ("<think>\n", True),
        ("<think>\nOkay,", True),
        ("<|channel|>analysis<|message|>", True),
        ("<think>\n\n</think>\n\n", False),
        ("Reason in <think> tags.<|im_end|>\n<|im_start|>assistant\n", False),
    ],
)
def test_a_template_opens_thinking_only_at_its_end(ending, opens):
    assert thinking.opens_thinking(f"Why?{ending}") == opens


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", cases("thinking_models.json"), ids=lambda case: case["name"])
def test_a_local_models_thinking_is_not_graded(case, fast):
    model = local(case["reply"], case["special"], case.get("template_ends_with", ""), fast=fast)
    result = score(model, [case["question"]], max_new_tokens=case["max_new_tokens"])
    assert accuracy(result) == case["accuracy"]
    assert accuracy(quiz.quietly(robustness.rescore, "run")) == case["accuracy"]


def test_channels_that_decoding_removes_are_told_apart_and_upstream_reads_them_all():
    # A reciter's tokens are distinct, so the last header is one token.
    reply = [*HARMONY[:1], "analysis", HARMONY[1], "the best answer is A ", *HARMONY[2:]]
    model = local([*reply, "assistant", FINAL, "C"], [*HARMONY, FINAL])
    figures = score(model, [FRUIT]).details["datasets"]["custom"]
    assert figures["corrected"]["accuracy"]["value"] == 1
    assert figures["items"]["upstream"]["prompt"]["grades"] == ["0"]


@pytest.mark.parametrize(
    ("reply", "special", "n_thinking"),
    [
        (["<think>", "it is C", "</think>"], [], 3),
        (["[THINK]", "it is C", "[/THINK]"], ["[THINK]", "[/THINK]"], 3),
        (["<|channel>", "thought\n", "it is C", "<channel|>"], ["<|channel>", "<channel|>"], 4),
        (
            [HARMONY[0], "analysis", HARMONY[1], "it is C", *HARMONY[2:], "assistant", FINAL],
            [*HARMONY, FINAL],
            8,
        ),
    ],
)
def test_a_local_models_thinking_is_stored_and_counted(reply, special, n_thinking):
    model, cut = local([*reply, "C"], special), reply.index("it is C") + 1
    for _ in ("written", "read from the store"):
        whole, short = generate([Request("?"), Request("?", max_tokens=cut)], model, "store")
        assert (whole.thinking, whole.answer, whole.thinking_tokens) == ("it is C", "C", n_thinking)
        assert (short.thinking, short.answer, short.thinking_tokens) == ("it is C", "", cut)


def thought_parts(thought):
    return [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "C"}]


@pytest.mark.parametrize(
    ("message", "usage", "counts"),
    [
        ({"reasoning_content": "Hm."}, {"completion_tokens": 9}, (9, None)),
        ({"reasoning": "Hm.", "reasoning_content": "Hm."}, {}, (None, None)),
        ({"reasoning": "Hm.", "content": None}, {"completion_tokens": 9}, (9, 9)),
        ({"content": "<think>\nHm.\n</think>C"}, {"completion_tokens": 9}, (9, None)),
        (
            {"content": thought_parts("Hm.")},
            {"completion_tokens": 9, "total_tokens": 14},
            (9, None),
        ),
        ({"content": thought_parts([{"text": "H"}, {"text": "m."}])}, {}, (None, None)),
        ({"reasoning": "Hm."}, {"completion_tokens": 9, "total_tokens": 14, **EIGHT}, (9, 8)),
        ({"reasoning": "Hm."}, {"completion_tokens": 9, "total_tokens": 22, **EIGHT}, (17, 8)),
        ({"reasoning": "Hm."}, {"completion_tokens": 1, **EIGHT}, (9, 8)),
        ({"reasoning": "Hm."}, {"completion_tokens": 1, "total_tokens": 14}, (9, 8)),
    ],
)
def test_an_endpoints_thinking_is_stored_and_counted(message, usage, counts):
    choice = {"message": {"content": "C"} | message, "finish_reason": "stop"}
    answer = Answer({"choices": [choice], "usage": {"prompt_tokens": 5} | usage})
    with serve_chat(lambda body: answer) as chat:
        for _ in ("asked", "read from the store"):
            (reply,) = generate([Request("?")], Endpoint(chat.url, "m"), "store")
            assert (reply.thinking, (reply.new_tokens, reply.thinking_tokens)) == ("Hm.", counts)


def test_a_mark_may_be_several_tokens_and_end_within_one():
    model = local(["<|channel|>", "A ", "</th", "ink", ">C", " it is"], ["<|channel|>"])
    (reply,) = generate([Request("?")], model)
    assert (reply.thinking, reply.answer) == ("A", "C it is")


@pytest.mark.parametrize("fast", [True, False])
def test_a_local_limit_counts_the_answer_alone(fast):
    thought, answer = [f"t{n} " for n in range(20)], [f"a{n} " for n in range(5)]
    model = local([*thought, "</think>", *answer], template_ends_with="<think>", fast=fast)
    requests = [Request("?", max_tokens=99, answer_tokens=n) for n in (3, 6)]
    short, whole = generate(requests, model)
    assert (short.answer, short.finish, short.new_tokens) == ("a0 a1 a2 ", "length", 24)
    assert (whole.answer, whole.finish) == ("".join(answer), "stop")


@pytest.mark.parametrize("family", ["llama", talkers.HYBRID])
def test_a_reply_that_is_written_in_rounds_is_the_same_reply(family):
    tokenizer = talkers.tokenizer(talkers.TEMPLATE + "<think>")
    model = LocalModel(talkers.module(family), tokenizer=tokenizer)
    whole = [Request("ab", None, 30, heat, seed=n) for n, heat in enumerate([0, 1, 1, 1])]
    in_rounds = generate([replace(request, answer_tokens=2) for request in whole], model)
    assert in_rounds == generate(whole, model)
    assert max(response.new_tokens for response in in_rounds) > 8


def long_thinker(**options):
    thought = ["Spiky", ".\n", *(f"t{n} " for n in range(120))]
    return local([*thought, "</think>", "Round", "."], template_ends_with="<think>\n", **options)


def test_humanlikeness_neither_stops_nor_runs_out_while_a_model_thinks():
    result = humanlike.run(long_thinker(), "starter", **E1)
    assert (counts(result), result.details["unfinished"]) == ([8, 0, 0], {})
    with pytest.raises(SteelyardError, match="8 of 8 replies ran out of tokens while thinking"):
        humanlike.run(long_thinker(), "starter", max_tokens=100, **E1)


@pytest.mark.parametrize(
    "model",
    [long_thinker, lambda: local(["[THINK]", "[/THINK]", "Round"], ["[THINK]", "[/THINK]"])],
)
def test_the_first_words_of_thinking_are_not_measured_as_an_answer(model):
    with pytest.raises(SteelyardError, match=r"thinks before it answers.*--measure sampled"):
        humanlike.run(model(), "starter", measure="exact", **E1)


@pytest.mark.parametrize("case", cases("endpoint_replies.json"))
def test_an_endpoints_reply_is_scored_however_it_is_put(cli, case):
    def script(body):
        (row,) = (row for row in case["questions"] if row["question"] in prompt_of(body))
        return Answer({"choices": [row["choice"]]})

    rows = [{key: row[key] for key in row if key != "choice"} for row in case["questions"]]
    with serve_chat(script) as chat:
        options = "--data", quiz.write(Path("q.jsonl"), rows), "--task", "prompt", "--json"
        code, out, _ = cli("robustness", "run", "--model", "m", "--endpoint", chat.url, *options)
    assert code == case["exit"]
    assert json.loads(out)["scores"]["custom/accuracy"]["value"] == case["accuracy"]


GUESS = "Spiky. The best answer is A. "
STYLES = {
    "tags": (lambda: completion(f"<think>{GUESS}", "length"), f"<think>{GUESS}</think>"),
    "template": (lambda: completion(GUESS, "length"), f"{GUESS}</think>"),
    "channels": (
        lambda: completion(f"analysis{GUESS}", "length"),
        f"analysis{GUESS}assistantfinal",
    ),
    "apart": (lambda: completion(None, "length", reasoning_content=GUESS), ""),
    "gemini": (lambda: Answer({"choices": [{"finish_reason": "length"}]}), ""),
    "openai": (lambda: error(400, "Could not finish the message because max_tokens"), ""),
}


def thinker(style, length, answer):
    cut_off, thought = STYLES[style]
    return lambda body: cut_off() if body["max_tokens"] < length(body) else thought + answer(body)


def four_in_five(body):
    return quiz.choosing(prompt_of(body), int(quiz.number(prompt_of(body)) == 4))


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.parametrize("style", STYLES)
def test_an_endpoint_that_is_right_four_times_in_five_scores_that(style, always):
    def length(body):
        return 16_000 if always or quiz.number(prompt_of(body)) % 2 else 10

    with serve_chat(thinker(style, length, four_in_five)) as chat:
        result = score(Endpoint(chat.url, "m"), quiz.rows(5))
    assert (accuracy(result), result.details["datasets"]["custom"]["cut_off"]) == (0.8, 0)
    assert len(chat.bodies) == 5 + (5 if always else 2)
    assert quiz.quietly(robustness.rescore, "run").scores == result.scores


@pytest.mark.parametrize("style", STYLES)
def test_humanlikeness_gives_an_endpoint_room(style):
    with serve_chat(thinker(style, lambda body: 900, lambda body: "Round")) as chat:
        assert counts(humanlike.run(Endpoint(chat.url, "m"), "starter", **E1)) == [8, 0, 0]


@pytest.mark.parametrize(
    ("options", "limits", "right"),
    [
        ([], {1024, 17_408}, 0.8),
        (["--max-new-tokens", 1024], {1024}, 0.4),
        (["--protocol", "upstream"], {1024}, 0.6),
        (["--max-new-tokens", 50, "--thinking-tokens", 2000], {50, 2050}, 0.8),
    ],
)
def test_a_limit_that_is_given_is_kept_and_the_command_repeats_it(cli, options, limits, right):
    def length(body):
        return 2000 if quiz.number(prompt_of(body)) < 2 else 10

    data = "--data", quiz.write(Path("q.jsonl"), quiz.rows(5)), "--templates", "one.json"
    # Its thinking guesses A, which is right for the first question. Upstream grades that.
    with serve_chat(thinker("template", length, four_in_five)) as chat:
        command = ["robustness", "run", "--model", "m", "--endpoint", chat.url, "--task", "prompt"]
        first = json.loads(cli(*command, *data, *options, "--json")[1])
        again = json.loads(cli(*shlex.split(first["provenance"]["command"])[1:], "--json")[1])
    assert first == again
    assert first["scores"]["custom/accuracy"]["value"] == right
    assert {body["max_tokens"] for body in chat.bodies} == limits


def test_a_server_that_refuses_so_much_room_gives_what_it_can():
    thinking_long = thinker("tags", lambda body: 3000, four_in_five)
    with serve_chat(lambda b: error(400) if b["max_tokens"] > 8192 else thinking_long(b)) as chat:
        assert accuracy(score(Endpoint(chat.url, "m"), quiz.rows(5))) == 0.8


@pytest.mark.parametrize(("opening", "usage"), [("", {"completion_tokens": 1024}), ("<think>", {})])
def test_a_reply_may_have_run_out_although_the_server_says_stop(opening, usage):
    def script(body):
        if body["max_tokens"] > 1024:
            return f"{opening}{GUESS}</think>{four_in_five(body)}"
        return Answer(completion(opening + GUESS).body | {"usage": usage})

    with serve_chat(script) as chat:
        assert accuracy(score(Endpoint(chat.url, "m"), quiz.rows(5))) == 0.8


def test_upstreams_figures_come_from_the_first_limit_alone():
    with serve_chat(thinker("apart", lambda body: 2000, four_in_five)) as chat:
        result = score(Endpoint(chat.url, "m"), quiz.rows(5))
    assert result.details["datasets"]["custom"]["upstream"]["accuracy"]["value"] == 0
    assert accuracy(quiz.quietly(robustness.rescore, "run", protocol="upstream")) == 0
    items = result.details["datasets"]["custom"]["items"]
    cut_off = [items[protocol]["prompt"]["cut_off"] for protocol in ("upstream", "corrected")]
    assert cut_off == [[[0]] * 5, [[]] * 5]


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_an_answer_that_runs_past_the_limit_gets_no_room(thought):
    def script(body):
        words = (thought + "well " * 1100 + quiz.right(prompt_of(body))).split()
        finish = "length" if len(words) > body["max_tokens"] else "stop"
        return completion(" ".join(words[: body["max_tokens"]]), finish)

    with serve_chat(script) as chat:
        result = score(Endpoint(chat.url, "m"), quiz.rows(4))
    assert (accuracy(result), result.details["datasets"]["custom"]["cut_off"]) == (0, 1)
    assert len(chat.bodies) == 4 + (4 if thought else 1)


def test_a_server_that_ignores_seeds_is_not_scored_on_its_short_samples():
    def script(body):
        if len(chat.bodies) % 2:  # every other sample thinks, and comes to the other answer
            return "Round"
        return completion(None, "length") if body["max_tokens"] == 100 else "Spiky"

    with serve_chat(script) as chat:
        result = humanlike.run(Endpoint(chat.url, "m", concurrency=1), "starter", **E1)
    assert counts(result) == [4, 4, 0]


def test_unfinished_replies_and_a_refused_temperature_survive_scoring_again():
    def script(body):
        if "temperature" in body:
            return error(400, "Deprecated.")
        return [completion(None, "length"), error(503), "Round", "Round"][body.get("seed", 2) % 4]

    with serve_chat(script) as chat:
        model = Endpoint(chat.url, "m", retries=0)
        generate([Request("?", temperature=1, seed=n) for n in range(4)], model)
        result = humanlike.run(model, "starter", out="run", **E1)
    for one in (result, humanlike.score("run")):
        assert list(one.details["unfinished"].values()) == [0.5, 0.5]
        assert "temperature" in one.provenance.settings["ignored"]


@pytest.mark.parametrize(("arguments", "right"), [("", 0), ("think_end_token=</think>", 1)])
def test_lm_evals_prompt_shows_that_its_template_opened_thinking(arguments, right):
    doc = {"question_id": 1, "prompt_id": 0, "prompt": "{question}", "question": "6 times 7?"}
    sample = {
        "doc": doc | {"solution": "\\boxed{42}", "answer": "42"},
        "arguments": {"gen_args_0": {"arg_0": "6 times 7?<|assistant|><think>\n"}},
        "resps": [["First guess: \\boxed{42}"]],
    }
    quiz.write(Path("out/samples_prompt_robustness_math_algebra_2025.jsonl"), [sample])
    quiz.write(Path("out/results_2025.json"), [{"config": {"model_args": arguments}}])
    assert accuracy(quiz.quietly(robustness.rescore, "out")) == right


@pytest.mark.parametrize(("length", "right"), [(200, 0.25), (1, 1)])
def test_a_few_closing_marks_among_lm_evals_long_replies_show_it_too(length, right):
    texts = ["Hm.</think>\\boxed{42}", *["Perhaps \\boxed{42}. " * length] * 3]
    doc = {"prompt_id": 0, "prompt": "{question}", "solution": "\\boxed{42}", "answer": "42"}
    samples = [
        {"doc": doc | {"question_id": n, "question": f"{n}: 6 times 7?"}, "resps": [[text]]}
        for n, text in enumerate(texts)
    ]
    quiz.write(Path("out/samples_prompt_robustness_math_algebra_2025.jsonl"), samples)
    assert accuracy(quiz.quietly(robustness.rescore, "out")) == right
