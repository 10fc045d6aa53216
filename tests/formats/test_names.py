"""The parser names of vLLM 0.35 and SGLang 1.0.1, and outputs in the formats that they stand for."""

import random

import pytest

import unspool
from tests.support.turns import check_rules, reply, tool
from unspool import FormatError, get_format

CALL_NAMES = {
    "vllm": """
        apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41
        dots ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc granite4
        granite_toolcall_parser hermes hf hunyuan_a13b hy_v3 hy_v4 inkling internlm k2_horizon kimi_k2 kimi_k3 lfm2
        ling3 llama3_json llama4_json llama4_pythonic longcat mimo minicpm5 minimax_m2 minimax_m3 mistral muse
        muse_glimmer musespark olmo3 openai phi4_mini_json plamo3 poolside_v1 pythonic qwen3_coder qwen3_json
        qwen3_xml ripple seed_oss step3 step3p5 step5 xlam zaya zaya_xml
    """,
    "sglang": """
        apertus2509 beam cohere_command4 deepseekv3 deepseekv31 deepseekv32 deepseekv4 deepseekv41 dots ergo ernie55
        flint gemma4 gigachat3 gigachat35 gigachat4 glm glm47 gpt-oss granite_toolcall_parser hermes hunyuan inkling
        inkling2 interns1 iquest_q1 k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3 mimo minicpm5 minimax-m2 minimax-m3
        mistral muse nanbeige poolside_v1 pythonic qwen qwen3_coder qwen4 response_template spark25 step3 step3p5
        step5 trinity xing4_0 zyphra_xml
    """,
}
REASONING_NAMES = {
    "vllm": """
        beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 gemma4 glm45
        glm47 granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling k2_horizon kimi_k2 kimi_k3
        ling3 mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3 mistral muse muse_glimmer musespark
        nemotron_v3 olmo3 openai_gptoss plamo3 poolside_v1 qwen3 ripple seed_oss step3 step3p5 step5 zaya
    """,
    "sglang": """
        apertus2509 beam cohere_command4 deepseek-r1 deepseek-v3 deepseek-v4 deepseek-v41 dots ergo ernie55 flint
        gemma4 gigachat35 gigachat4 glm45 gpt-oss granite_thinking_parser hunyuan inkling interns1 iquest_q1
        k2_horizon kimi kimi_k2 kimi_k3 ling3 mimo minimax minimax-append-think minimax-m3 mistral muse nanbeige
        nemotron_3 poolside_v1 qwen3 qwen3-thinking qwen4 response_template step3 step3p5 step5 xing4_0
    """,
}
NAMES = [
    (server, kind, name)
    for kind, servers in (("calls", CALL_NAMES), ("reasoning", REASONING_NAMES))
    for server, names in servers.items()
    for name in names.split()
]

TOOLS = [tool("moor", {"berth": {"type": "string"}})]
MOOR = ("moor", {"berth": "7"})
JSON = '{"name": "moor", "arguments": {"berth": "7"}}'
INVOKE = '<invoke name="moor">\n<parameter name="berth">7</parameter>\n</invoke>'
PAIR = "<arg_key>berth</arg_key><arg_value>7</arg_value>"
INKLING = '<|content_invoke_tool_json|>{"name":"moor","args":{"berth":"7"}}<|end_message|>'
BEAM = ' to=moor<|channel|>analysis <|constrain|>xml<|message|><rfl:parameter name="berth">\n7\n</rfl:parameter>'

CALLS = [
    ("beam", BEAM + "<|call|>"),
    ("dots", f"<dots_function_call>\n{INVOKE}\n</dots_function_call>"),
    ("dots", f"<dots_function_call>{JSON}</dots_function_call>"),
    ("ergo", f"<ctrl3>{JSON}<ctrl4><ctrl100>"),
    ("ernie55", f"<ernie:tool_call>\n{INVOKE}\n</ernie:tool_call>"),
    ("gigachat3", f"<|function_call|>{JSON}"),
    (
        "gigachat4",
        '<｜GCML｜tool_calls>\n<｜GCML｜invoke name="moor">\n<｜GCML｜parameter name="berth" string="true">7'
        "</｜GCML｜parameter>\n</｜GCML｜invoke>\n</｜GCML｜tool_calls>",
    ),
    ("hy_v3", f"<tool_calls>\n<tool_call>moor<tool_sep>\n{PAIR}\n</tool_call>\n</tool_calls>"),
    ("hy_v4", f"<tool_calls><tool_call>moor{PAIR}</tool_call></tool_calls>"),
    ("hunyuan", f"<tool_calls><tool_call>moor<tool_sep>{PAIR}</tool_call></tool_calls>".replace(">", ":0a1b>")),
    ("inkling", INKLING),
    ("inkling", f"moor{INKLING}"),
    ("inkling", f"<|message_model|>moor{INKLING}<|content_model_end_sampling|>"),
    ("internlm", '<|action_start|><|plugin|>\n{"name": "moor", "parameters": {"berth": "7"}}<|action_end|>'),
    ("interns1", f"<|action_start|> <|plugin|>\n{JSON}<|action_end|>"),
    ("iquest_q1", f"<iquest_tool_call>moor{PAIR}</iquest_tool_call>"),
    (
        "k2_horizon",
        "<ifm|tool_calls>\n<ifm|tool_call>moor\n<ifm|arg_key>berth</ifm|arg_key>\n<ifm|arg_value>7</ifm|arg_value>\n"
        "</ifm|tool_call>\n</ifm|tool_calls>",
    ),
    ("k2_horizon", f"<ifm|tool_calls><ifm|tool_call>{JSON}</ifm|tool_call></ifm|tool_calls>"),
    ("lfm2", f"<|tool_call_start|>[{JSON}]<|tool_call_end|>"),
    ("longcat", f"<longcat_tool_call>\n{JSON}\n</longcat_tool_call>"),
    ("mimo", "<tool_call><function=moor><parameter=berth>7</parameter></function></tool_call>"),
    ("olmo3", '<function_calls>moor(berth="7")</function_calls>'),
    (
        "plamo3",
        "<|plamo:begin_tool_requests:plamo|><|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>moor"
        "<|plamo:end_tool_name:plamo|><|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>"
        '{"berth": "7"}<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>'
        "<|plamo:end_tool_requests:plamo|><|plamo:tag|>",
    ),
    ("seed_oss", "<seed:tool_call>\n<function=moor>\n<parameter=berth>7</parameter>\n</function>\n</seed:tool_call>"),
    (
        "step3",
        '<｜tool_calls_begin｜><｜tool_call_begin｜>\nfunction<｜tool_sep｜><steptml:invoke name="moor">'
        '<steptml:parameter name="berth">7</steptml:parameter></steptml:invoke>'
        "<｜tool_call_end｜><｜tool_calls_end｜>",
    ),
    ("trinity", f"<think>\n<tool_call>\n{JSON}\n</tool_call>\n</think>"),
    ("xing4_0", "<tool_call>moor<param_key>berth</param_key><param_value>7</param_value></tool_call>"),
    ("xing4_0", '<tool_call>moor{"berth": "7"}</tool_call>'),
    ("xing4_0", f"<tool_call>{JSON}</tool_call>"),
    ("xlam", f"[TOOL_CALLS][{JSON}]"),
    ("xlam", f"<tool_call>[{JSON}]</tool_call>"),
    (
        "zaya",
        "<zyphra_tool_call>\n<function=moor>\n<parameter=berth>\n7\n</parameter>\n</function>\n</zyphra_tool_call>",
    ),
]

# The name, what the prompt ends with, and the output.
THOUGHTS = [
    (
        "beam",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
    ),
    ("ergo", "\nAssistant<ctrl0><ctrl1>", "Hm.<ctrl2>Yes.<ctrl100>"),
    ("ernie45", None, "Hm.\n</think>\n<response>\nYes.\n</response>\n"),
    ("ernie55", "<ernie:think>", "Hm.</ernie:think>Yes."),
    ("gemma4", None, "<|channel>\nHm.\n<channel|>Yes."),
    ("granite", None, "Here is my thought process: Hm. Here's my response: Yes."),
    ("granite", None, "Here's my thought process:\nHm.\nHere is my response:\nYes."),
    ("hunyuan_a13b", None, "<think>\nHm.\n</think>\n<answer>\nYes.\n</answer>"),
    ("hy_v3", None, "<think>Hm.</think>Yes."),
    ("hy_v4", "<｜Assistant｜><think:0a1b>", "Hm.</think:0a1b>Yes."),
    (
        "inkling",
        "<|end_message|><|message_model|>",
        "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>",
    ),
    ("k2_horizon", None, "Hm.</ifm|think>Yes."),
    ("k2_horizon", "assistant\n<ifm|think_faster>\n", "Hm.</ifm|think_faster>Yes."),
    ("kimi", None, "◁think▷Hm.◁/think▷Yes."),
    ("plamo3", "<|plamo:begin_think:plamo|>", "Hm.<|plamo:end_think:plamo|>Yes.<|plamo:tag|>"),
    ("seed_oss", None, "<seed:think>Hm.</seed:think>Yes."),
]


def read(text, format, prompt=None):
    message = check_rules(random.Random(0), text, format, TOOLS, prompt)
    assert message.problems == []
    return reply(message)


def test_the_list_is_whole():
    assert len(set(NAMES)) == 200


@pytest.mark.parametrize(("server", "kind", "name"), NAMES)
def test_a_name_resolves_or_says_why_not(server, kind, name):
    if name in ("hf", "response_template"):
        with pytest.raises(FormatError, match="the one that a checkpoint declares"):
            get_format(**{kind: name})
        return
    format = get_format(**{kind: name})
    assert format.reads_calls if kind == "calls" else format.reasoning or format.channels or "append" in name


@pytest.mark.parametrize(("name", "text"), CALLS, ids=[name for name, _ in CALLS])
def test_a_call(name, text):
    assert read(text, get_format(name)) == ("", "", [MOOR])


@pytest.mark.parametrize(("name", "prompt", "text"), THOUGHTS, ids=[name for name, *_ in THOUGHTS])
def test_reasoning(name, prompt, text):
    assert read(text, get_format(reasoning=name), prompt) == ("Hm.", "Yes.", [])


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        (
            "beam",
            "<|start|>user<|message|>Go to=7<|end|><|start|>assistant",
            f"{BEAM}<|end|><|start|>assistant{BEAM}<|call|>",
        ),
        ("inkling", "Go.<|end_message|><|message_model|>", f"moor{INKLING}<|message_model|>moor{INKLING}"),
    ],
    ids=["beam", "inkling"],
)
def test_calls_in_messages_of_their_own(name, prompt, text):
    assert read(text, get_format(name, name), prompt) == ("", "", [MOOR, MOOR])


def test_mimo_pads_no_value():
    text = "<tool_call><function=moor><parameter=berth>\n7\n</parameter></function></tool_call>"
    assert read(text, get_format("mimo"))[2] == [("moor", {"berth": "\n7\n"})]


def test_append_think_leaves_reasoning_in_the_content():
    assert read("Hm.</think>Yes.", get_format("minimax_m2", "minimax-append-think")) == ("", "Hm.</think>Yes.", [])


@pytest.mark.parametrize("name", ["qwen3", "olmo3", "kimi_k3", "cohere_command4", "seed_oss"])
def test_an_output_with_no_markers_is_content_where_reasoning_only_may_be_open(name):
    assert get_format(reasoning=name).reasoning.may_start_open
    assert unspool.parse("Yes.", get_format(reasoning=name)).content == "Yes."
