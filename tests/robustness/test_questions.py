"""Drawing a sample of the questions."""

from steelyard.robustness.data import load_data
from tests.support import quiz


def test_samples_are_stratified_nested_and_blind_to_the_order_of_rows(tmp_path):
    rows = quiz.rows(100, subject=lambda i: "big" if i < 70 else "middle" if i < 99 else "small")
    (forwards,), (backwards,) = (
        load_data(quiz.write(tmp_path / "rows.jsonl", order)).sets for order in (rows, rows[::-1])
    )

    def drawn(questions, size, seed=0):
        return {(q.subject, q.text) for q in questions.sample(size, seed).questions}

    assert sorted(subject for subject, _ in drawn(forwards, 3)) == ["big", "middle", "small"]
    assert [subject for subject, _ in drawn(forwards, 21)].count("big") == 14
    assert drawn(forwards, 3) < drawn(forwards, 21) == drawn(backwards, 21)
    assert drawn(forwards, 21) != drawn(forwards, 21, seed=1)
