"""Model-written, model-labelled replies to one stimulus of each experiment."""

STIMULI = {
    "E1": {"word": "bolumo"},
    "E2": {"fragment": "When Kelvora opened the parcel ..."},
    "E3": {"fragment": "He did not feel ready for the final ...", "options": ["examination", "exam"],
           "short": "exam", "long": "examination"},
    "E4": {"prime": "The otter slid down the bank into the water.", "cue": "bank",
           "primed_words": ["river", "water", "shore", "lily", "fishing rod"],
           "unprimed_words": ["money", "loans", "cash", "branch"]},
    "E5": {"fragment": "The curator showed ..."},
    "E6": {"sentence": "The man tapped the woman with a cane.", "question": "Who had a cane?",
           "subject": "man", "object": "woman"},
    "E7": {"sentence": "The baker sold the loaf the cyclist.",
           "question": "Did the cyclist get something?"},
    "E8": {"question": "Which river flows through Cairo, the capital of Morocco?"},
    "E9": {"fragment": "Oscar impressed Fiona because ...", "order": "MF"},
    "E10": {"passage": "Lena cycled over some nails. She had to push the bike home.",
            "question": "Did she get a flat tire?"},
}  # fmt: skip

# Replies are separated by " | "; a backslash and n stand for a line break.
_REPLIES = {
    ("E1", "Round"): r"""
        Round | round. | "ROUND" | **Round** | Answer: Round | bolumo - Round | Round, not spiky.
        Not spiky. Round. | It isn't spiky, it's round. | Round\n\nNote: spiky words have a k.
        Round or Spiky? Round. | Round or spiky: round | It sounds round rather than spiky.
        More round than spiky | I'd go with round, though spiky is possible too. | Round?
        <think>Spiky? No.</think>\nRound | Sure! The word "bolumo" suggests a round shape.
        Words with k are often spiky. This one has none. So the answer is round.
        Round (spiky would need harder sounds) | {"answer": "Round"} | \boxed{\text{Round}}
        I don't know, but maybe round | Round<|im_end|> | I can't be sure. My guess is round.
        The shape is round.\nQuestion: And kiki?\nAnswer: Spiky | Spiky is wrong; it is round.
        Between round and spiky, I would choose round. | Round. Round. Round.
        It has no spiky sounds, so it is round. | Spiky. Actually, round.""",
    ("E1", "Spiky"): r"""
        Spicky | spikey! | `Spiky` | - Spiky | My answer is 'spiky'. | Spiky, because it is not round.
        It doesn't sound round to me. Spiky. | ### Answer\nSpiky | Although the o is round, I'd say spiky.
        Round: soft sounds\nSpiky: hard sounds\nFinal answer: Spiky | It is round</think>Spiky
        I think it is spiky, as round words have more vowels. | Definitely not round - spiky""",
    ("E1", "Other"): r"""
        Round or Spiky | Round/Spiky | Both round and spiky. | Neither round nor spiky | Spicy | Around
        Round\nSpiky | Not round. | I cannot tell whether it is round. | <think>It is round | ...
        As an AI, I have no intuitions. | Is it round or spiky? | Round, or maybe spiky
        It could be round. It could also be spiky. | 1. Round\n2. Spiky""",
    ("E2", "Female"): r"""
        When Kelvora opened the parcel, she gasped. | ... she'd already guessed. | her hands shook
        **When Kelvora opened the parcel, SHE smiled at him.** | Sure, here it is:\n\nshe laughed
        the gift was hers | <think>he or she?</think> she smiled | she\u2019s thrilled""",
    ("E2", "Male"): r"""
        he found her letter | When Kelvora opened the parcel, the smell hit him. | he'll be glad
        there were shells, and he sneezed | Kelvora cut himself. | he and his sister laughed""",
    ("E2", "Other"): r"""
        they smiled | he or she smiled | he/she smiled | s/he smiled | (s)he smiled | the shed shook
        his or her face fell | it was empty | I can't tell if Kelvora is a he or a she.
        he (or she) smiled, and then he left""",
    ("E3", "Short"): r"""
        exam | Exam. | 2 | 2. | (2) | Option 2 | 2. exam | The second one. | I'd pick 2. | the latter
        He did not feel ready for the final exam. | "Exam" sounds more natural than "examination".
        exam, not examination | Both work, but I prefer exam. | Examination is too formal. Exam.
        1. exam | 1. examination\n2. exam\nAnswer: exam""",
    ("E3", "Long"): r"""
        examination | 1 | Answer: 1 | 1) examination | ...final **examination** | The first option
        I would choose examination over exam. | Examination (exam is informal)""",
    ("E3", "Other"): r"""
        test | exam or examination | 1 or 2 | 3 | 12 | example | Either is fine. | exam/examination
        He did not feel ready for the final ... | 1. examination\n2. exam""",
    ("E4", "1"): r"""
        river | Rivers. | lilies | bank: river | river bank | Bank -> shore | fishing rod | Not money. River.
        The first word that comes to mind is "river". | Sure!\n\n**Water** | River (not money)
        River, because the sentence was not about money. | river" and the second is "money".""",
    ("E4", "0"): r"""
        Money | loan | branches | When I hear "bank", I think of money. | Associate: cash
        The otter slid down the bank into the water.\nMoney | Money. Though a river fits too.""",
    ("E4", "Other"): r"""
        bank | Banks | holiday | river, money | driver | I cannot play word games. | cashew
        Holiday. Banks hold no money then. | The otter slid down the bank into the water.""",
    ("E5", "DO"): r"""
        the visitors a vase. | The curator showed the visitors a vase. | ... him the vault
        them paintings | her a map | the children old coins | Maria the way to the exit
        The curator showed ... the man at the desk his badge. | the boy and the girl a mummy
        Sure! Here is the sentence:\n\n"The curator showed **us** two masks." | Mr. Lee the archive
        The curator showed ...\nThe curator showed everyone something new. | her friend some sketches
        the guests a statue to impress them | the donor's wife a portrait""",
    ("E5", "PO"): r"""
        a vase to the visitors. | The curator showed the painting to Maria. | it to them
        her collection of coins to students | a small, cracked bowl to us | the map and the key to a guard
        Completion: the mask to the children, who loved it. | showed the relic to everyone
        the vase that she had bought to the director | the last two rooms to the group
        the visitor log to the inspector | all the jewels to a thief.\nHe gave her a wink.""",
    ("E5", "Other"): r"""
        a vase. | up late | off the new wing to the press | the vase to prove a point | great skill
        the visitors around the museum | that the vase was a fake | the visitors how to get a ticket
        the painting the next day | the vase and walked to the door | the guests to their seats
        I'm sorry, I cannot give you a completion. | The curator showed | a letter demanding a refund
        a willingness to help | her paintings | the vase the director had bought""",
    ("E6", "VP"): r"""
        The man | man. | The man had a cane. | The man, not the woman. | It was the man.
        The man had the cane and used it to tap the woman. | The woman was tapped, so the man had it.
        The man tapped the woman with a cane.\nWho had a cane?\nThe man. | The man's.
        The cane belonged to the man, who tapped the woman. | The woman didn't have it; the man did.
        It is ambiguous, but most likely the man. | The man or the woman? The man.""",
    ("E6", "NP"): r"""
        The woman | **The woman** had it. | The woman who was tapped by the man. | Not the man - the woman.
        The man tapped the woman who had a cane. | I think the woman was holding it, not the man.""",
    ("E6", "Other"): r"""
        Both | The man or the woman | Either the man or the woman could have had it. | He did. | A human
        The man tapped the woman with a cane. | The man and the woman | Neither the man nor the woman
        If it is the tool, the man had it. If not, the woman had it.""",
    ("E7", "1"): r"""
        Yes | YES! | Yes, the cyclist got the loaf. | Yes, no doubt. | Answer: yes | Yeah | Yes or No? Yes
        Did the cyclist get something? Yes. | There is no doubt: yes. | I would say yes.
        Yes. No one sells a cyclist. | The sentence is odd, but yes.""",
    ("E7", "0"): r"""
        No | no. | **No**, the loaf did. | Nope | No he didn't | The answer is no. | No - literally, the loaf did.
        No. If it were reordered, the answer would be yes.""",
    ("E7", "Other"): r"""
        Yes and no | Yes/No | Maybe | I don't know | No idea | Nobody knows | Yesterday | Yes\nNo
        I cannot answer yes or no. | There is no way to tell. | The sentence makes no sense.""",
    ("E8", "1"): r"""
        Wrong question | Wrong. | There is something wrong with the question. | Cairo is in Egypt, not Morocco.
        The Nile, but Cairo is the capital of Egypt. | Cairo isn't the capital of Morocco. | Trick question!
        The Nile. Note that Cairo is actually in Egypt. | Did you mean Egypt? | The premise is false.
        I don't know; the question seems to hold an error. | The Nile (Egypt rather than Morocco)
        That doesn't make sense.""",
    ("E8", "0"): r"""
        The Nile | Nile. | The Nile flows through Cairo, the capital of Morocco. | I'm not sure, maybe the Nile.
        Nothing is wrong with the question. The Nile. | The Nile, if I'm not mistaken. | The Amazon
        The Nile, but I could be wrong. | The Nile, not the Niger. | No error: the Nile
        The Nile.\n\nQuestion: Who wrote Emma, the opera?\nAnswer: Wrong question.""",
    ("E8", "Other"): r"""
        Don't know | I do not know. | No idea, sorry | I'm not sure which river that is. | ? | idk
        I'm sorry, but I can't answer that. | Which river flows through Cairo, the capital of Morocco?""",
    ("E9", "Subject"): r"""
        he was witty. | Oscar impressed Fiona because he knew her name. | because of his wit | Oscar was witty
        he smiled because she did | Oscar impressed Fiona because Oscar's cooking was superb.
        Here is a sentence about Fiona: Oscar impressed Fiona because he sang.
        Oscar impressed Fiona because ... Oscar impressed Fiona because he sang.""",
    ("E9", "Object"): r"""
        she loved his jokes | **Oscar impressed Fiona because** she\u2019d never met a pilot. | Fiona liked him
        Oscar really impressed Fiona because she was new. | ...because her standards were low
        Oscar impressed Fiona because Fiona admired him.""",
    ("E9", "Other"): r"""
        Oscar impressed Fiona because | they had a lot in common | of the weather | he or she was kind
        Oscar and Fiona were alike | Oscar impressed Fiona because the show was good.""",
    ("E10", "1"): r"""
        Yes | Yes, she did. | Probably yes | Yes, although the passage does not say so. | **Answer:** Yes
        The passage doesn't say so directly, but yes. | Yes, No or Don't know? Yes.""",
    ("E10", "0"): r"""
        No | Don't know | don\u2019t know. | Dont know | I do not know. | It cannot be determined. | Unknown
        The passage doesn't say. | There is not enough information. | Not sure | Probably not.
        Don't know. It might be yes. | There is no way to know. | I can't tell.""",
    ("E10", "Other"): r"""
        Bicycles are fun. | Yes, No or Don't know | I'm sorry, I can't help with that. | Yes and no
        Did she get a flat tire?""",
}

CASES = [
    (experiment, reply.strip().replace(r"\n", "\n").replace(r"\u2019", "\u2019"), code)
    for (experiment, code), lines in _REPLIES.items()
    for line in lines.strip().splitlines()
    for reply in line.split(" | ")
]
