# ruff: noqa: RUF001
"""Translating the words that announce an answer into English, which the readers understand."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache


def _any(spaced: str, unspaced: str = "") -> str:
    """Make a pattern for any of these words, with `_` for a space. `unspaced` may touch others."""

    def either(words: str) -> str:
        return "|".join(sorted(words.split(), key=len, reverse=True)).replace("_", " ")

    # Indic vowel signs are not letters to `\w`.
    letter = r"[^\W_]|[\u0900-\u0963\u0970-\u0dff]"
    whole = rf"(?<!{letter})(?i:{either(spaced)})(?!{letter})"
    return f"(?:{whole}|{either(unspaced)})" if unspaced else f"(?:{whole})"


# Languages that write a decimal comma.
_ANSWER_WITH_COMMA = _any(
    "(?:end)?antwort(?:möglichkeit)? (?:eind)?antwoord "
    "r[ée]ponse respuesta resposta risposta răspuns(?:ul)? "
    "odpowied[źz](?:ią)? odpověď odpoveď odgovor svar(?:et)? vastaus válasz cevap cevab[ıi] "
    "yan[ıi]t[ıi]? jawaban(?:nya)? đáp_án đáp_số câu_trả_lời trả_lời απάντηση "
    "ответ(?:ом)? відповідь відповіддю отговор(?:ът)? одговор жауа[пб]ы?"
)
_ANSWER_WITH_POINT = _any(
    "jawapan(?:nya)? jibu sagot idahun ìdáhùn (?:ال|فال)?[إا]جابة (?:ال|فال)?جواب پاسخ ה?תשובה "
    "उत्तर जवाब উত্তর জবাব ਉੱਤਰ ਜਵਾਬ જવાબ ઉત્તર ଉତ୍ତର பதில் விடை సమాధానం జవాబు ಉತ್ತರ ഉത്തരം 답",
    "答案 答え 回答 解答 正解 정답 답변 (?<![가-힣])답(?=[은:]) 答(?=:) คำตอบ ตอบ",
)
_RESULT = _any(
    "lösung(?:en)? (?:end)?ergebnis résultat solution(?=_est) soluci[óo]n soluciones resultado "
    "solu[çc][ãa]o soluzione risultato oplossing uitkomst wynik sonuç hasil(?:nya)? kết_quả "
    "решение результат",
    "结果 結果 결과",
)
_OPTION = _any(
    "option opci[óo]n op[çc][ãa]o opzione optie opcja alternativ[ae]? letra lettre lettera "
    "buchstabe inciso choix wahl lösung solution solución seçenek şık pilihan opsi phương_án "
    "вариант варіант буква (?:ال)?خيار گزینه विकल्प বিকল্প επιλογή",
    "选项 選項 選択肢 选择 選擇 선택지 보기 ตัวเลือก ข้อ",
)
_CORRECT = _any(
    "richtige? korrekte? beste correct[aeo] corret[ao] corrett[ao] cert[ao] giusta esatta bonne "
    "juiste? poprawna prawidłowa doğru(?:dur)? benar tepat đúng правильн[а-яі]+ верн[а-я]+ верен "
    "(?:ال)?صحيحة? صحیح درست सही সঠিক σωστή",
    "正确的? 正確的? 最佳 正しい 올바른 ถูกต้อง",
)
_IS = _any(
    "ist lautet wäre est serait es sería será [éè] seria este is luidt är er on je jest to brzmi "
    "adalah ialah yaitu là ni ay είναι это является будет це е هي هو היא है होगा आहे হল হলো হচ্ছে છે",
    "就是 是 为 為 は 은 는 คือ",
)
_THEREFORE = _any(
    "also daher somit deshalb folglich demnach donc alors entonces por_lo_tanto portanto então "
    "a_seguinte siguiente suivante folgende "
    "quindi dunque dus więc zatem die der das la le el lo il de het το η",
    "应该 應該 应当 应 應 选 選",
)
_CLOSING_IS = _any(
    "है हैं होगा आहे છે হবে است ہے seçeneği(?:dir)? şıkkı(?:dır)?",
    "'[dt][ıiuü]r です である となります になります だ 입니다 번입니다 이다 예요 이에요 ครับ ค่ะ",
)
_NOT = _any(
    "nicht keine? falsche?n? pas fausse faux mauvaise no n[ãa]o non incorrect[aeo] incorret[ao] "
    "errad[ao] errata sbagliata fals[ao] niet foute? nie błędna inte ikke değil(?:dir)? yanlış "
    "bukan tidak salah không sai не неверн[а-я]+ неверен неправильн[а-яі]+ ليست? (?:ال)?خاطئة? "
    "نیست نہیں नहीं गलत নয়",
    "不 错误的? 錯誤的? ではな ではあり じゃな 間違 [가이]_아[니닙] 틀린 ไม่",
)
_OR = _any(
    "oder o ou oppure lub albo nebo eller vagy veya ya_da atau hoặc hay или либо або чи ή "
    "أو او یا או या अथवा বা অথবা",
    "或者 或 也可能是 还是 還是 または あるいは もしくは か 또는 혹은 หรือ",
)
_AND = _any("und y et e en och og ve dan và и і και و और এবং", "和 与 與 と 와 과 및 และ")
_BUT = _any("sondern sino mais mas ma maar а")
_BECAUSE = _any(
    "weil denn car(?=_(?:il|elle|ce?|les?|la?)\\b) "
    "parce puisque porque pues ya_que pois perché poiché omdat ponieważ "
    "çünkü karena vì потому так_как поскольку لأن क्योंकि",
    "因为 因為",
)

MULTIPLIER = re.compile(
    r"\b(?:mil|mille|milli?[oó]n\w*|milliard\w*)\b|[百千万萬億亿천만억]|тыс|млн|млрд|милли|"
    "लाख|हज|करोड|ألف|مليون"
)
"""Words after a number that, unlike a unit, change its value."""

_LABEL = r"(?<![A-Za-z])[A-J](?![A-Za-z])"
_WRAPPING = r"[ *,$(){}\[\]\\]{0,8}"
# What may stand between the noun and its verb, as in "respuesta a esta pregunta es".
_GAP = rf"(?:(?!{_LABEL}|{_NOT})[^\n\d.:=!?$\\]){{0,40}}?"
_LINK = rf"(?:{_IS}|[:=】]|[-–—](?= ))"
_FILLER = rf"(?:[ *,:]{{0,6}}(?:{_IS}|{_OPTION}|{_THEREFORE}|[ao](?= [(*]*(?:{_LABEL}|{_OPTION}))))"
_NOUN = re.compile(
    rf"{_ANSWER_WITH_COMMA}|{_ANSWER_WITH_POINT}|{_CORRECT} ?{_OPTION}"
    rf"|{_OPTION}(?: yang)? {_CORRECT}|Lösung(?=[: *(]+{_LABEL})"
    rf"|(?:{_RESULT}|Richtig|Korrekt)(?= {_IS}(?: la)?[: *(]+{_LABEL}(?! ?=))"
)
RESULT_IS = rf"{_RESULT} ?(?:{_IS}|sind|son|:)(?: {_THEREFORE})?"
"""Phrases like "the result is". They also introduce a step, so count only at a response's end."""
_VALUE = rf"{_WRAPPING}(?:{_LABEL}|-?\d[\d.,/]{{0,30}}+){_WRAPPING}"
_LINKED = re.compile(
    rf"{_GAP}{_LINK}{_FILLER}{{0,5}}"
    # Hindi and Turkish put the verb last, and Russian has none.
    rf"|{_FILLER}{{0,3}}(?={_VALUE}(?:[.\n]|$|{_BECAUSE}|[^\n.]{{0,40}}{_CLOSING_IS}))"
)
_PRAISED = re.compile(rf"{_CORRECT} ?$")
_UNLINKED = re.compile(rf"{_FILLER}{{0,3}}(?={_VALUE})")
_DISOWNED = re.compile(rf"{_NOT} ?$")
_DENIED = re.compile(rf":?(?:{_VALUE}(?:{_IS} )?{_NOT}| ?{_NOT}{_VALUE})")
# "nicht A, sondern B"
_RULED_OUT = re.compile(rf"{_NOT} (?:l[ae] )?\(?[A-J]\)?,? {_BUT} (?=(?:l[ae] )?[(*]*{_LABEL})")
_ENDS = r"(?<=[A-J\d)}$*\]])"
_BEGINS = rf"(?=[(*]*{_LABEL}|\**-?\d|[a-z] ?=|\$[^\s.,]|\\(?:boxed|[(\[]))"
_CUE = re.compile(f"{_ANSWER_WITH_COMMA}|{_ANSWER_WITH_POINT}|{_CORRECT}|{_RESULT}")
# "B ist richtig"
_IS_CORRECT = re.compile(
    rf"({_LABEL}[)*]*) ?(?:选项|選項)?(?:(?:{_IS}|[が이가]) ?(?:{_THEREFORE} |a )?"
    rf"(?:{_ANSWER_WITH_COMMA} )?|(?=[^\0-\x7f]))(?:{_CORRECT}|正解|정답)"
)
_REWRITES = [
    (re.compile(pattern), english)
    for pattern, english in (
        # "故选B"
        (rf"[选選](?<![不能可果若].)[择擇]?:?(?= ?[(*]*{_LABEL})", ". I choose "),
        # What ends a value, and what joins two.
        (rf"{_ENDS} ?{_CLOSING_IS}|(?:です|입니다)(?=\.|$)", "."),
        (rf"{_ENDS},? ?{_BECAUSE}", " because "),
        (rf"{_ENDS},?\s{{0,3}}(?:{_OR}|of(?= {_LABEL}))\s{{0,3}}(?:l[ae] )?{_BEGINS}", " or "),
        (rf"{_ENDS},?\s{{0,3}}{_AND}\s{{0,3}}(?:l[ae] )?{_BEGINS}", " and "),
    )
]
_PUNCTUATION = str.maketrans(
    {"。": ". ", "।": ". ", "۔": ". ", "，": ", ", "、": ", ", "،": ", ", "：": ":", "’": "'"}
    | dict.fromkeys("\u00a0\u202f\u3000", " ")
    | dict.fromkeys("\u200e\u200f\u202a\u202b\u202c\u2066\u2067\u2068\u2069", "")
    | {chr(code): chr(code - 0xFEE0) for code in (0xFF08, 0xFF09, *range(0xFF21, 0xFF3B))}
)
# Letters that look like the prompt's Latin ones, or that have the same place in their alphabet.
_LETTERS = dict(zip("АВСЕБГΑΒΓΔΕأبجد", "ABCEBDABCDEABCD", strict=True))
_OTHER_LETTER = re.compile(rf"(?<=[ :(*{{])[{''.join(_LETTERS)}](?=[.,)*}}\n]|$)")
_UNMISTAKABLE = re.compile(r"(?<![\d,(\[{])\d+,\d\d?(?![\d,)\]\\])|\d\{,\}\d\d?(?!\d)|\b0,\d{3}")
_MOST_CUES = 200


def in_english(text: str) -> str:
    """Rewrite `Die richtige Antwort lautet daher B` as `Die richtige answer is B`."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_PUNCTUATION)
    nouns = []
    has_cue = _may_have_a_cue(text)
    if has_cue and _NOUN.search(text):
        text = _RULED_OUT.sub("", _OTHER_LETTER.sub(lambda found: _LETTERS[found[0]], text))
        nouns = list(_NOUN.finditer(text))[-_MOST_CUES:]
    for noun in reversed(nouns):
        before = text[max(0, noun.start() - 20) : noun.start()]
        link = _LINKED.match(text, noun.end())
        if link is None and _PRAISED.search(before):
            link = _UNLINKED.match(text, noun.end())
        if link and not (_DISOWNED.search(before) or _DENIED.match(text, link.end())):
            text = f"{text[: noun.start()]} answer is {text[link.end() :]}"
    if has_cue:
        text = _IS_CORRECT.sub(r" \1 is correct. ", text)
    for pattern, english in _REWRITES:
        text = pattern.sub(english, text)
    return text


def _may_have_a_cue(text: str) -> bool:
    """Rule out most English responses by looking up their words, which is faster than a search."""
    if not text.isascii() or "solution est" in text.lower():
        return True
    return any(map(_is_a_cue, set(re.findall(r"[A-Za-z]{1,30}", text))))


@lru_cache(maxsize=1 << 16)
def _is_a_cue(word: str) -> bool:
    return _CUE.match(word) is not None


def writes_decimal_commas(text: str) -> bool:
    """Tell whether a response's language or numbers show that its commas are decimal marks."""
    return bool(_UNMISTAKABLE.search(text) or re.search(_ANSWER_WITH_COMMA, text))


_JOINTS = {
    "answer": f"{_ANSWER_WITH_COMMA}|{_ANSWER_WITH_POINT}",
    "never": rf"ではありません|ではない|ではなく|じゃない|[가이] 아[니닙]\w*|ไม่ใช่|{_NOT}",
    "or": _OR,
    "and": _AND,
    "but": f"{_BUT}|而是",
    "because": _BECAUSE,
    "actually": _any("nein eigentlich nee нет", "いいえ"),
    "maybe": _any(
        "vielleicht quizás? talvez forse misschien kanskje возможно शायद",
        "可能 也许 也許 たぶん かもしれ 아마",
    ),
    "is": f"{_IS}|c'est|{_CLOSING_IS}",
    "of": _any("von de del di do da des du van av का की के", "的 の 의 ของ"),
    "the": f"{_THEREFORE}|{_any('un une una ein eine um uma los las les', '它 それ')}",
}
_JOINT = re.compile("|".join(f"(?P<{word}_>{pattern})" for word, pattern in _JOINTS.items()))


def joints(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the end and the English of each word that holds a sentence together."""
    for found in _JOINT.finditer(text):
        yield found.start(), found.end(), str(found.lastgroup).rstrip("_")
