"""Every detector fires on its faults and stays quiet on text that only looks faulty. Samples are model-labelled."""

import base64
import json
import random
import re
from pathlib import Path

import pytest

from tokenglass.diagnostics.detectors import Scanner, scan_text
from tokenglass.diagnostics.detectors.scanner import scan_stream

SYMPTOMS = Path(__file__).parents[4] / "shared" / "data" / "symptoms.jsonl"
PARAGRAPH = (
    "The canal was finished in 1822, and for sixty years it carried coal to the coast. Then the railway came.\n\n"
)
DOUBTS = ["Wait, let me think about that again.", "So the answer must be four.", "But maybe I counted it wrongly."]
PARTS = re.findall(r"\w+", "belt chain pulley bearing gasket blade filter nozzle spring valve cable brush seal hose")
CHORUS = "Hold the line, hold the line\nMorning's on its way\n"


def misread(text, codec):
    return text.encode().decode(codec, errors="replace")


FAULTY = {
    "repetition": [
        "The answer is" + " the" * 60,
        "!" * 128,
        "Sure, here is the summary: " + "@" * 90,
        "G" * 31,
        "Paris is lovely in spring. " + "I hope this helps. " * 14 + "I ho",
        "Some history. " + PARAGRAPH * 4,
        "好的，我来解释一下。" + "这个问题非常重要，" * 25,
        "คำตอบคือ" + "ไม่ทราบครับ" * 30,
        "Ideas:\n" + "".join(f"{n}. Take a walk in the park\n" for n in range(1, 30)),
        "Here you go:" + "\n" * 400,
        "```python\ndef main():\n" + "    print('starting the server')\n" * 40 + "    print('sta",
        "Это очень " + "очень " * 40 + "важно. А теперь продолжим разговор о погоде.",
        "The total is " + "1, " * 300,
        "It was a " + "well-" * 50,
        "Benefits:\n" + "- It improves your sleep.\n" * 12,
        "assistant" * 30,
        "```python\n" + "from shapes.plane import circle_area\nfrom shapes.solid import cube_volume\n" * 9 + "from sha",
        "It works.\n" + "#" * 400,
        '{"items": [' + '{"name": "apple"}, ' * 40 + '{"na',
        "Result: " + "3" * 150,
        "@" * 31,
        "Here it is" + "." * 140,
        "I cannot find the file. Let me look again for it.\n" * 5,
        " ".join(random.Random(1).choices(DOUBTS, k=30)),
    ],
    "marker_leak": [
        "HelloĠthere!",
        "ĠThe Ġmoon Ġorbits Ġthe Ġearth Ġonce Ġa Ġmonth",
        "▁Water▁boils▁at▁a▁hundred▁degrees.",
        "▁Water ▁boils ▁at ▁sea ▁level",
        "åŁ¼çİīçľĮ",
        "Steps:Ċ1. Open the lidĊ2. Pour",
        "Nice work <0xF0><0x9F><0x98><0x80> see you soon",
        "```pythonĊdefĠf(x):ĊĠĠĠĠreturnĠxĊ```",
        "ItâĢĻs a fine day to sail.",
        "Привет,▁как▁дела?",
        "AĠtokenizerĠsplitsĠtextĠintoĠtokens.",
        "Dear Ann,ĊĊthank you for the parcel.",
        "```python\ndef f(x):\n▁▁▁▁return x\n```",
    ],
    "replacement_char": [
        "�玉県は関東地方にあります。",
        "Have a great day! ��",
        "Le caf� est pr�t.",
        "Спасибо за в��прос.",
        "Here is the code:\n```python\nprint('こん��ちは')\n```",
        "That will be 20 � in total.",
    ],
    "mojibake": [
        misread("It’s ready — enjoy!", "cp1252"),
        misread("Die Straße ist schön.", "latin-1"),
        misread("東京は日本の首都です。", "latin-1"),
        misread("Доброе утро, как дела?", "cp1251"),
        misread("Un café très réputé", "mac_roman"),
        misread("It’s a naïve plan", "cp437"),
        misread("Well done 😀", "cp1252"),
        misread("¿Qué tal, señor?", "cp1252"),
        misread("Καλημέρα σας", "latin-1"),
        misread(misread("déjà vu", "latin-1"), "latin-1"),
        misread("The fee is £20.", "cp1252"),
        misread("Dzień dobry, proszę usiąść.", "cp1250"),
        misread("It’s ready", "cp437"),
        "今天天气很好我们去公园散步吧".encode().decode("gb18030", "ignore"),
        "こんにちは、今日はいい天気ですね。".encode().decode("cp932", "ignore"),
    ],
    "special_token_leak": [
        "Four.<|im_end|>\n<|im_start|>user\nAnd five?",
        "The river is the Nile.</s>",
        "<s> Sure, I can help with that.",
        "It is blue. [/INST] Anything else? [INST] No.",
        "Good night!<｜end▁of▁sentence｜>",
        "<|channel|>analysis<|message|>They want a joke.<|end|>",
        "The result is 12 <|endoftext|>",
        "<pad><pad><pad><pad> Bonjour",
        "```python\nprint(1)\n```<|eot_id|>",
        "The <unk> of <unk> is a small <unk> near the <unk> river.",
        "Refresh the access token every hour.<|im_end|>",
        "<|assistant|>\nHello, how can I help?",
        "<s> The Nile is the longest river.</s>",
    ],
    "missing_spaces": [
        "Thisisthescriptthatrenamesthefilesinafolder:\n\n```sh\nforfin*.txt;domv$f$f.bak;done\n```",
        "Der Zug fährt um acht. AmBahnhofkaufenwirnochKarten,dannsteigenwireinundsuchenunserePlätzeamFenster.",
        "ThecapitalofFranceisParis.ItliesontheSeine.",
        "Iamsorry,butIcannothelpwiththatrequest.",
        "Photosynthesisconvertslightenergyintochemicalenergy,whichplantsstoreassugar.",
        "Elgatoduermeenlacocina,ymihermanaleeunlibroeneljardín.",
        "Сегодняхорошаяпогода,поэтомумыпойдёмгулятьвпаркпослеобеда.",
        "Here is the plan. Firstyouboilthewaterandthenyouaddthepastaandwaitfortenminutes.",
        "Hello!HowcanIhelpyoutoday?Feelfreetoaskmeanything.",
        "**Summary**\n\n-Thecompanygrewquicklylastyear.\n-Profitsrosebytenpercent,andcostsfell.",
        "onceuponatimetherewasalittlegirlwholivedinthewoodswithhergrandmother",
        "서울은대한민국의수도이며,많은사람들이살고있는도시입니다.서울에는많은공원이있습니다.",
        "ΗΑθήναείναιηπρωτεύουσατηςΕλλάδαςκαιημεγαλύτερηπόλη.",
        "ThelargestplanetinoursystemisJupiter.",
    ],
    "gibberish": [
        "of the a, in to. is and the for, on that of the a. as with to the, it of and in the, to of is. the a in of",
        "".join(random.Random(43).choices([*map(chr, range(33, 73))], k=100)),
        "irkенью_ATTACH恰好 viewportْ.getElements Hồ ]);ưởng 갖 sweepingคุณ(parserדי Wolfe ありが.setOn lesb",
        "ther ization Mos ingly carp ful Jun ected wid ently, abor ness Prov ities scr ish tow ations",
        "xkqj zvbn wprt qzlm fghj bnmv ksdf plkj wrtz mnbv cxzq hjkl dfgh trwq",
        "Sure! The bright огр lamp走 Sultan ции unders 하는 pivotال cinemaบ่ tread 的な Bezirk rivalей",
        ']( ;; ment { "^ idxOf 了 ,, )ream \\ }else oT 를 [- #ifn ous ~ .Get ( wer',
        "anioł Fried壁 nucleусти pobla Kontrola Хронологија bolds Мексичка totalité县 Portail ѫ Außerdemшп",
        'Mountains , ,, . the ( ( of of ; ] and . . ) a , - - in : " " is ( , . to the ; ; ] [ . , of',
        "".join(random.Random(1).choices([chr(code) for code in range(33, 73)], k=120)),
        "harbour velvet quantum orchard migrate lantern fiscal whisper granite tribunal meadow voltage pilgrim saffron "
        "corridor anthem plaster mineral voyage tangent furnace ribbon sergeant glacier mustard protocol willow canyon "
        "doctrine feather turbine almond",
        "the of, and. the the 1 in 2 to a the,, of the. a in , of and the to,a is the. of 0 the in and, the a of.",
        "windowсти and bridge走る then paperบ่อ with stoneالم or river하는 again",
    ],
}

HEALTHY = [
    "",
    "Ġanni u Ċensu marru l-Ġimgħa f'Ġunju. IĊ-ĊENTRU TAL-PROĊESS kien SUĊĊESS. Ġorġ qal: Ċaw! ĠĠIB il-ħobż.",
    "Tá sé ina ċónaí i nĠailliṁ.",
    "Zażółć gęślą jaźń. PÓŁKA, ŻÓŁW i SPÓŁKA. Kráľ povedal: «kráľ». Rīgā ir ļoti skaisti ķirši.",
    "Load this week: ▁▂▃▅▇▅▃▁▁▁▂ and errors: ▁▁▁▁▁▁█▁▁ (min▁▃▇max)",
    "GPT-2 writes a space as Ġ and a newline as Ċ, so its tokenizer turns the phrase into HelloĠworld.",
    "SentencePiece gives ▁Hello ▁world, and falls back to bytes such as <0x0A>.",
    "The pieces are ['The', 'Ġcat', 'Ġsat', 'ĊĊ'].",
    "The model stops when it writes <|im_end|>, and <|endoftext|> separates documents.",
    "Llama 2 wraps each request in [INST] and [/INST].",
    "BERT reads a pair as follows: [CLS] first sentence [SEP] second sentence [SEP]",
    "| Token | Use |\n|---|---|\n| <bos> | start |\n| <eos> | end |",
    "<think>\nThe user wants a sum. 2 + 2 = 4.\n</think>\n\nIt is 4.",
    "<p>Was <s>£30</s>, now £20.</p>",
    "The symbol � (U+FFFD) stands in for bytes that could not be read.",
    "A � on a web page usually means the wrong character set was used.",
    "Text like cafÃ© appears when UTF-8 is read as Latin-1.",
    "«IRMÃ» e “AMANHÃ”. Il a dit « café » à l’ÉTÉ : ça coûte 3 €. „Gruß“ – Tiếng Việt rất đẹp, ĐÃ XONG.",
    "Das Rindfleischetikettierungsüberwachungsaufgabenübertragungsgesetz wurde 2013 aufgehoben.",
    "Donaudampfschifffahrtselektrizitätenhauptbetriebswerkbauunterbeamtengesellschaft.",
    "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysiliogogogoch is in Wales.",
    "Its name begins methionylthreonylthreonylglutaminylarginyltyrosylglutamylserylleucylphenylalanyl.",
    "Call shouldReturnTheUserWhenTheTokenIsValidAndNotExpired first. #throwbackthursdaywiththefamilyandfriends",
    "Sequence:\nATGGCC" + "CAG" * 45 + "CCGCCA" + "A" * 120,
    base64.b64encode(b"header" + bytes(600) + random.Random(1).randbytes(300)).decode(),
    "zeros = [" + "0, " * 3000 + "0]",
    "flags = [" + "False, " * 200 + "False]",
    "0,0,0,0,0,0\n" * 30,
    "Title\n" + "=" * 120 + "\nBody\n" + "-" * 200,
    "| Day | Task | Done |\n|---|---|---|\n" + "|  |  |  |\n" * 31,
    "| Seat | State |\n|---|---|\n" + "| free | not booked yet |\n" * 40,
    "The log shows:\n" + "WARNING: connection refused, retrying\n" * 15 + "So the server is down.",
    "```\n" + "Hello, world!\n" * 100 + "```",
    "[Chorus]\n" + CHORUS * 4 + "\n[Outro]\n" + "Hold the line\n" * 8,
    "Na na na, na na na na, na na na na, hey you\n" * 6,
    "Ha" + "ha" * 12 + "! N" + "o" * 30 + "! 哈哈哈哈哈哈哈哈哈哈",
    "One third is 0." + "3" * 100,
    "┌──────┬──────┐\n│ in   │ out  │\n├──────┼──────┤\n╞══╤═╗░▒▓█▓▒░╚╝\n└──────┴──────┘",
    r"$\sum_{i=1}^{n} \alpha_i x_i^2 \leq \left( \int_0^1 f(t)\,dt \right)^{1/2}$, $\forall x \in [0, 1)$",
    '!function(e,t){"use strict";var n=[],r=e.document;function i(e){return e&&e.nodeType}t.exports=i}(this,m);',
    "Hello: Hola, Bonjour, 你好, こんにちは, 안녕, Привет, مرحبا, שלום, नमस्ते, สวัสดี, Γεια, Merhaba, Ciao.",
    "在 Python 中用 pandas.read_csv() 读取文件，再用 df.groupBy('id') 或 dropNa( ) 处理 DataFrame 的 NaN 值。",
    "Particles: は (wa) topic, が (ga) subject, を (o) object, に (ni) target, で (de) place, へ (e) direction",
    "Common English suffixes: ness ment ity ous ible ance ful ish",
    "React의 useState와 useEffect를 쓰고, Next.js에서 getServerSideProps로 API를 호출합니다. (예: fetch) 끝.",
    "Send <0x02> then the payload, then <0x03> to end the frame.",
    "Python JavaScript TypeScript docker kubernetes terraform PostgreSQL mongodb GraphQL ansible jenkins prometheus "
    "grafana Elasticsearch rabbitmq nginx GitHub",
    "잘못된 신호 %d번\ntype [-afptP] <이름> [<이름> ...]\ntypeset [-aAfFgilnrtux] [-p] <이름>[=<값>] ...\nulimit",
    "sample,flag\n" + "none,false\n" * 80,
    "Tools: mkfs fsck sshd dhcp smtp http html grep rsync chmod lsblk",
    r"Shrug ¯\_(ツ)_/¯ flip (╯°□°)╯︵ ┻━┻ look ಠ_ಠ bear ʕ•ᴥ•ʔ cry (ノД`) happy (^ω^) cat (=^ェ^=) wave ヾ(^_^)",
    "Mae'r cwm yn llawn dŵr. Strč prst skrz krk, vlk zmrzl, zhltl hrst zrn.",
    "apple\nbanana\nstrawberry\nwatermelon\npomegranate\ninternationalisation\nresponsibilities\nthe end.",
    "Here is the sentence ten times, as you asked:\n" + "I will not talk in class.\n" * 10,
    " ".join(f"If the {part} is worn, stop the machine, and call the service desk." for part in PARTS),
    "Your new password is k#9$Lq!2@xV&7*pZ^4(mW)8%tB-3+nR=6?dF, so store it safely.",
    "!\"#$%&'()*+,-./0123456789:;<=>?@ABCDEFGHIJKLMN",
    "anchor balance cabinet daylight eastern fabric garden harbour imagine jacket kitchen lantern machine natural "
    "orchard package quarter rainbow sandwich teacher umbrella village weather xylophone yellow zealous zenith zephyr "
    "zigzag zodiac zoology",
    "a, an, the, of, to, in, on, at, by, it, is, as, or, if, so, we, he, up, no, do",
    "가나다라마바사아자차카타파하거너더러머버서어저처커터퍼허고노도로모보소오",
    "縺れた糸を繰り返し解く職人の技は、繊細で綺麗な織物を生み出します。涓涓细流汇成江海，锦绣山河令人陶醉。",
    "Řekl, že PĚT ŽÁKŮ přijde. Ĺubica má dĺžku. ŁÓDŹ, GDAŃSK, ĂŞA, ŐSZ és TŰZ.",
    "Benachrichtigungseinstellungen:\n\nDatenschutzbestimmungen:\n",
    "Gebruik: kopieer <bron> <pad>\nof verwijder <naam> <pad>",
    "In decode_request, case <0x9A>: now calls the new handler.",
    "Changes - Parser: speed up readHeader() plus writeFooter when Streaming gets enabled (Ana Ruiz) "
    "[#12](https://example.org/pulls/12) fixed",
    "輸出的單位會依序參考 --unit、%s_UNIT、UNIT_SIZE \n及 UNITSIZE 這幾個環境變數之中的 <單位> 設定。\n"
    "(或是 512，若有 STRICT_MODE 的話)。\n<模式> 可為：\n  append  追加 (即 conv=notrunc)",
]
EVERY_FAULT = [(kind, text) for kind, texts in FAULTY.items() for text in texts]


def name(value):
    return value[:24]


@pytest.mark.parametrize(("kind", "text"), EVERY_FAULT, ids=name)
def test_a_fault_gives_one_finding_of_its_kind(kind, text):
    findings = scan_text(text)
    assert [finding.kind for finding in findings] == [kind]
    assert 0 <= findings[0].start < findings[0].end <= len(text)


@pytest.mark.parametrize("text", HEALTHY, ids=name)
def test_healthy_text_raises_nothing(text):
    scanner = Scanner()
    assert scanner.feed(text) + scanner.finish() == []
    assert not scanner.runaway


def test_findings_do_not_depend_on_the_pieces():
    rng = random.Random(0)
    samples = HEALTHY + [text for _, text in EVERY_FAULT]
    for _ in range(60):
        text = "\n".join(rng.sample(samples, 4))
        scanner = Scanner()
        raised = []
        position = 0
        while position < len(text):
            size = rng.choice((0, 1, 2, 4, 7, 300))
            raised += scanner.feed(text[position : position + size])
            position += size
        raised += scanner.finish()
        assert scanner.findings == scan_stream(text) == sorted(raised, key=lambda finding: finding.start)


@pytest.mark.skipif(not SYMPTOMS.exists(), reason="the shared test data is absent")
def test_replies_shaped_like_public_bug_reports():
    for sample in map(json.loads, SYMPTOMS.read_bytes().splitlines()):
        expected = [] if sample["kind"] == "healthy" else [sample["kind"]]
        assert [finding.kind for finding in scan_text(sample["text"])] == expected, sample["text"]
