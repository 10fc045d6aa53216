"""The built-in formats. A new model is a new entry here, and no code anywhere.

Order matters: where several entries fit a model equally well, the first is the one that is detected.
"""

from dataclasses import dataclass, replace
from typing import Any

from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, Pythonic, Tagged
from unspool.formats.format import Format
from unspool.formats.shapes import (
    calls,
    deepseek,
    dsml,
    functions,
    hunyuan,
    in_section,
    invokes,
    json_block,
    json_list,
    pairs,
    python_list,
    reasoning,
)
from unspool.formats.syntax import CallSyntax, Channels, ReasoningSyntax, Spelling


@dataclass(frozen=True)
class Entry:
    """A built-in format, and the `models` that write it.

    `aliases` are the names that vLLM's and SGLang's parser flags have for it. `model_type` is set for models
    whose vocabulary still has the tokens of a format that they no longer write.
    """

    format: Format
    models: str
    aliases: tuple[str, ...] = ()
    model_type: str | None = None


# Servers have these names for the format that a checkpoint declares.
OWN_FORMAT = ("hf", "response_template")

_LLAMA_JSON = JsonObject(arguments_keys=("parameters", "arguments"))
_COHERE_JSON = JsonObject("tool_name", ("parameters",), "tool_call_id")
_COHERE_WRAPPERS: dict[str, Any] = {
    "content_open": ("<|START_RESPONSE|>", "<|START_TEXT|>"),
    "noise": ("<|END_RESPONSE|>", "<|END_TEXT|>"),
}
_INKLING_JSON = JsonObject(arguments_keys=("args", "arguments", "parameters"))
_LFM2 = ("<|tool_call_start|>", "<|tool_call_end|>")
_THINK = ReasoningSyntax("<think>\n", "\n</think>")
_COHERE_THINKING = ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>")
_HUNYUAN_THINK = reasoning("think", also_open=("<think:{_}>",), also_close=("</think:{_}>",))
_MINIMAX = "]<]minimax[>["

_KIMI_K2 = CallSyntax(
    HeaderJson(),
    open="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    close="<|tool_calls_section_end|>",
)
_KIMI_K3 = CallSyntax(
    Tagged(
        '<|open|>argument key="{key}" type="{type}"<|sep|>',
        "<|close|>argument<|sep|>",
        string_type="string",
        escaped_keys=True,
    ),
    open="<|open|>tools<|sep|>",
    head='<|open|>call tool="{name}" index="{id}"<|sep|>',
    tail="<|close|>call<|sep|>",
    close="<|close|>tools<|sep|>",
)
_KIMI_K3_JSON_BLOCK = replace(
    _KIMI_K3,
    arguments=HeaderJson(),
    head=_KIMI_K3.head + ' <|open|>json type="object"<|sep|>',
    tail="<|close|>json<|sep|> " + _KIMI_K3.tail,
)
_KIMI_K3_WRAPPERS: dict[str, Any] = {
    "content_open": ("<|open|>response<|sep|>",),
    "noise": ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
}

_HARMONY = Format(
    channels=Channels(
        start="<|start|>assistant",
        body="<|message|>",
        ends=("<|end|>", "<|call|>"),
        reasoning=("analysis",),
        channel="<|channel|>",
        constraint="<|constrain|>",
        namespace="functions.",
        content="final",
        calls="commentary",
    ),
    end=("<|return|>",),
)
_ATEM = Format(
    channels=Channels("<|start|>assistant", "<|message|>", ends=("<|eom|>",), reasoning=("self",), content="user"),
    end=("<|eot|>",),
)

# It is the usual syntax, but has to be tried after a marker that also starts with a bracket.
_BARE_LIST = replace(
    json_list(""), written=Spelling(HeaderJson(), '{"name": "{name}", "arguments": ', "}", "[", ", ", "]")
)
_STEP3 = CallSyntax(
    Tagged('<steptml:parameter name="{key}">', "</steptml:parameter>\n", padding="\n"),
    open="<｜tool_calls_begin｜>\n",
    head='<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">\n',
    tail="</steptml:invoke><｜tool_call_end｜>\n",
    close="<｜tool_calls_end｜>",
)
_K2_HORIZON = pairs("ifm|tool_call", "ifm|arg_key", "ifm|arg_value")
_K2_TYPED = replace(
    _K2_HORIZON,
    arguments=Tagged(
        "<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_type>{_}</ifm|arg_type>\n<ifm|arg_value>", "</ifm|arg_value>\n"
    ),
)
_PLAMO3 = Format(
    ReasoningSyntax("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>", may_start_open=True),
    end=("<|plamo:tag|>",),
)
_PLAMO3_CALL = CallSyntax(
    HeaderJson(),
    open="<|plamo:begin_tool_requests:plamo|>",
    head="<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
    "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
    tail="<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
    close="<|plamo:end_tool_requests:plamo|>",
)

# A message may name a tool or an author before its kind. The prompt has the start of the first.
_INKLING = Format(
    ReasoningSyntax("<|content_thinking|>", "<|end_message|>"),
    tuple(
        CallSyntax(_INKLING_JSON, header + "<|content_invoke_tool_json|>", "<|end_message|>")
        for header in ("", "<|message_model|>{_}", "{_}")
    ),
    content_open=("<|content_text|>", "<|message_model|>{_}<|content_text|>"),
    noise=("<|end_message|>", "<|message_model|>"),
    end=("<|content_model_end_sampling|>",),
)

# These are harmony's markers, but a call has no namespace, and its arguments are tagged.
_BEAM_NEXT = "<|end|><|start|>assistant"
_BEAM_CALL = Spelling(
    Tagged('<rfl:parameter name="{key}">', "</rfl:parameter>", padding="\n"),
    head=" to={name}<|channel|>analysis <|constrain|>xml<|message|>",
    separator=_BEAM_NEXT,
    close="<|call|>",
)
_BEAM = Format(
    ReasoningSyntax("<|channel|>analysis<|message|>", _BEAM_NEXT, also_close=("<|end|>",)),
    (CallSyntax(_BEAM_CALL.arguments, _BEAM_CALL.head, tail="<|{_}|>", written=_BEAM_CALL),),
    content_open=("<|channel|>final<|message|>",),
    noise=("<|end|>", "<|start|>assistant", "<|call|>"),
    end=("<|return|>",),
    content_close=_BEAM_NEXT,
)

CALLS: dict[str, Entry] = {
    "hermes": Entry(
        calls(json_block("tool_call")),
        "Hermes 2 and 3, Qwen2.5, Qwen3, QwQ, Granite 4, MiMo-VL, ERNIE 4.5",
        ("qwen", "qwen25", "qwen3_json", "granite4", "ripple", "ernie45"),
    ),
    "qwen3_coder": Entry(
        calls(*functions("tool_call")),
        "Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Step 3.5",
        ("qwen3_xml", "qwen4", "step3p5", "step5", "granite_toolcall_parser", "nanbeige"),
    ),
    "llama3_json": Entry(
        calls(
            CallSyntax(_LLAMA_JSON, separator="; "),
            CallSyntax(_LLAMA_JSON, open="<|python_tag|>", separator="; "),
            CallSyntax(Pythonic(), open="<|python_tag|>", head="{name}.call", separator="; "),
            json_list("", keys=_LLAMA_JSON),
        ),
        "Llama 3.1 to 3.3, Llama 4",
        ("llama3", "llama4_json"),
    ),
    "pythonic": Entry(
        calls(python_list(), python_list("<|python_start|>", "<|python_end|>"), python_list("<|python_tag|>")),
        "Llama 3.2, Llama 4, Gemma 3, ToolACE",
        ("llama4_pythonic",),
    ),
    "mistral": Entry(
        calls(
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}[ARGS]"),
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}"),
            json_list("[TOOL_CALLS]"),
            CallSyntax(JsonObject(), head="[TOOL_CALLS]"),
            call_id="{random:9}",
        ),
        "Mistral, Ministral, Devstral, Magistral",
    ),
    "deepseek_v3": Entry(
        calls(deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```"), deepseek("function<｜tool▁sep｜>{name}\n")),
        "DeepSeek V3, R1, R1 distills",
    ),
    "deepseek_v31": Entry(calls(deepseek("{name}<｜tool▁sep｜>")), "DeepSeek V3.1"),
    "deepseek_v32": Entry(dsml("function_calls"), "DeepSeek V3.2", model_type="deepseek_v32"),
    "deepseek_v4": Entry(dsml("tool_calls"), "DeepSeek V4", model_type="deepseek_v4"),
    "deepseek_v41": Entry(dsml("calls", gap=" "), "DeepSeek V4.1", model_type="deepseek_v41"),
    "glm45": Entry(
        calls(pairs("tool_call")),
        "GLM 4.5 and later, Ling 3, Laguna, Spark 2.5",
        ("glm", "glm47", "poolside_v1", "ling3", "flint", "spark25"),
    ),
    "kimi_k2": Entry(
        calls(
            _KIMI_K2,
            replace(_KIMI_K2, head=_KIMI_K2.head.replace("functions.", "")),
            replace(_KIMI_K2, head=_KIMI_K2.head.replace(":{id}", "")),
            call_id="functions.{name}:{index}",
        ),
        "Kimi K2",
    ),
    "kimi_k3": Entry(calls(_KIMI_K3_JSON_BLOCK, _KIMI_K3, **_KIMI_K3_WRAPPERS), "Kimi K3"),
    "minimax_m2": Entry(calls(*invokes("minimax:tool_call")), "MiniMax M2"),
    "minimax_m3": Entry(
        calls(
            CallSyntax(
                NestedXml(_MINIMAX + "<{key}>", _MINIMAX + "</{key}>"),
                open=_MINIMAX + "<tool_call>\n",
                head=_MINIMAX + '<invoke name="{name}">',
                tail=_MINIMAX + "</invoke>\n",
                close=_MINIMAX + "</tool_call>",
            )
        ),
        "MiniMax M3",
    ),
    "gemma4": Entry(
        calls(CallSyntax(Brace('<|"|>'), "<|tool_call>call:{name}", "<tool_call|>"), end=("<|tool_response>",)),
        "Gemma 4",
    ),
    "functiongemma": Entry(
        calls(
            CallSyntax(Brace("<escape>", quotes_all=True), "<start_function_call>call:{name}", "<end_function_call>")
        ),
        "FunctionGemma",
    ),
    "harmony": Entry(_HARMONY, "gpt-oss", ("openai", "gpt-oss")),
    "atem": Entry(
        replace(_ATEM, calls=invokes("atem:function_calls", "atem:")),
        "Muse Glimmer, Onyx",
        ("muse", "muse_glimmer", "musespark"),
    ),
    "functools": Entry(calls(json_list("functools")), "Phi-4 mini, FireFunction v2", ("phi4_mini_json",)),
    "granite": Entry(calls(json_list("<|tool_call|>"), json_list("<tool_call>")), "Granite 3"),
    "xlam": Entry(
        calls(
            json_list("[TOOL_CALLS]"),
            _BARE_LIST,
            json_list("<tool_call>", "</tool_call>"),
            *[json_list(f"```{language}\n", "\n```") for language in ("json", "")],
        ),
        "xLAM",
    ),
    "granite_20b_fc": Entry(calls(CallSyntax(JsonObject(), head="<function_call> ")), "Granite 20B function calling"),
    "hunyuan_a13b": Entry(calls(json_list("<tool_calls>", "</tool_calls>")), "Hunyuan A13B, Apriel 1.5 and 1.6"),
    "apertus": Entry(
        calls(json_list("<|tools_prefix|>", "<|tools_suffix|>", JsonObject(name_key=""))), "Apertus", ("apertus2509",)
    ),
    "command_r7b": Entry(
        calls(json_list("<|START_ACTION|>", "<|END_ACTION|>", _COHERE_JSON), **_COHERE_WRAPPERS),
        "Command R7B, Command A, Cohere2 MoE",
        ("cohere_command3", "cohere_command4"),
    ),
    "command_r_plus": Entry(calls(json_list("Action:\n```json\n", "\n```", _COHERE_JSON)), "Command R+"),
    "gigachat3": Entry(
        calls(
            CallSyntax(JsonObject(), head="<|message_sep|>\n\nfunction call<|role_sep|>\n"),
            CallSyntax(JsonObject(), head="<|function_call|>"),
            end=("<|message_sep|>",),
        ),
        "GigaChat 3 and 3.1",
    ),
    "functionary_v32": Entry(
        calls(CallSyntax(HeaderJson(), head=">>>{name}\n"), content_open=(">>>all\n",)), "Functionary 3.2"
    ),
    "minicpm5": Entry(
        calls(
            CallSyntax(
                Tagged('<param name="{key}">', "</param>", cdata=True), '<function name="{name}">', "</function>"
            )
        ),
        "MiniCPM5",
    ),
    "lfm2": Entry(calls(python_list(*_LFM2), json_list(*_LFM2)), "LFM2, LFM2.5"),
    "trinity": Entry(calls(json_block("tool_call"), noise=("<think>", "</think>")), "Trinity"),
    "longcat": Entry(calls(json_block("longcat_tool_call")), "LongCat Flash"),
    "internlm": Entry(
        calls(*(CallSyntax(_LLAMA_JSON, f"<|action_start|>{gap}<|plugin|>\n", "<|action_end|>") for gap in ("", " "))),
        "InternLM 2 and later, Intern-S1",
        ("interns1",),
    ),
    "olmo3": Entry(
        calls(CallSyntax(Pythonic(), "{name}", open="<function_calls>", separator="\n", close="</function_calls>")),
        "Olmo 3",
    ),
    "mimo": Entry(calls(*functions("tool_call", padding="")), "MiMo V2"),
    "seed_oss": Entry(calls(*functions("seed:tool_call")), "Seed-OSS"),
    "zaya": Entry(calls(*functions("zyphra_tool_call")), "ZAYA1", ("zaya_xml", "zyphra_xml")),
    "dots": Entry(
        calls(
            *invokes("dots_function_call", padding="\n"), *in_section("dots_function_call", CallSyntax(JsonObject()))
        ),
        "dots",
    ),
    "ernie55": Entry(calls(*invokes("ernie:tool_call", padding="\n")), "ERNIE 5.5"),
    "step3": Entry(calls(_STEP3, replace(_STEP3, head=_STEP3.head.replace("function", "\nfunction"))), "Step 3"),
    "gigachat35": Entry(
        calls(*invokes("｜GCML｜tool_calls", "｜GCML｜", typed=True), end=("<|message_sep|>",)),
        "GigaChat 3.5 and 4",
        ("gigachat4",),
    ),
    "hy_v3": Entry(hunyuan("tool_sep", "", gap="\n"), "Hunyuan 3", ("hunyuan",)),
    "hy_v4": Entry(hunyuan("", gap=""), "Hunyuan 4"),
    "iquest_q1": Entry(calls(pairs("iquest_tool_call")), "IQuest Q1"),
    "xing4_0": Entry(
        calls(
            pairs("tool_call", "param_key", "param_value", gap="", padding="\n"),
            CallSyntax(HeaderJson(), "<tool_call>{name}", "</tool_call>"),
            json_block("tool_call"),
        ),
        "Xing 4.0",
    ),
    "k2_horizon": Entry(
        calls(*in_section("ifm|tool_calls", _K2_HORIZON, _K2_TYPED, json_block("ifm|tool_call"))), "K2 Horizon"
    ),
    "plamo3": Entry(calls(_PLAMO3_CALL, end=_PLAMO3.end), "PLaMo 3"),
    "inkling": Entry(_INKLING, "Inkling", ("inkling2",)),
    "beam": Entry(_BEAM, "Beam"),
    "ergo": Entry(calls(CallSyntax(JsonObject(), "<ctrl3>", "<ctrl4>"), end=("<ctrl100>",)), "Ergo"),
}

REASONING: dict[str, Entry] = {
    "think": Entry(
        Format(_THINK),
        "Qwen3, GLM, Kimi K2, DeepSeek V3.1 and later, and most others",
        ("deepseek_v3", "poolside_v1", "flint", "ripple"),
    ),
    "deepseek_r1": Entry(
        Format(replace(_THINK, starts_open=True)),
        "DeepSeek R1, QwQ, Qwen3 Thinking, MiniMax M2, Step 3",
        ("qwen3-thinking", "minimax_m2", "minimax", "step3", "step3p5", "step5", "gigachat35"),
    ),
    "qwen3": Entry(
        Format(replace(_THINK, may_start_open=True)),
        "Those of `think` whose prompt may open the reasoning",
        (
            *("glm45", "glm47", "kimi_k2", "deepseek_v4", "deepseek_v41", "nemotron_v3", "nemotron_3", "mimo", "ling3"),
            *("granite_thinking_parser", "dots", "nanbeige", "interns1", "qwen4", "xing4_0", "gigachat4", "olmo3"),
            *("holo2", "zaya", "iquest_q1", "minicpmv"),
        ),
    ),
    "mistral": Entry(Format(ReasoningSyntax("[THINK]", "[/THINK]")), "Magistral, Ministral 3"),
    "gemma4": Entry(Format(ReasoningSyntax("<|channel>thought\n", "<channel|>", also_open=("<|channel>",))), "Gemma 4"),
    "harmony": Entry(_HARMONY, "gpt-oss", ("openai_gptoss", "gpt-oss")),
    "kimi_k3": Entry(
        Format(
            ReasoningSyntax("<|open|>think<|sep|>", "<|close|>think<|sep|>", may_start_open=True), **_KIMI_K3_WRAPPERS
        ),
        "Kimi K3",
    ),
    "minimax_m3": Entry(Format(reasoning("mm:think")), "MiniMax M3"),
    "command_r7b": Entry(
        Format(_COHERE_THINKING, **_COHERE_WRAPPERS), "Command R7B, Command A, Cohere2 MoE", ("cohere_command3",)
    ),
    "cohere_command4": Entry(
        Format(replace(_COHERE_THINKING, may_start_open=True), **_COHERE_WRAPPERS),
        "Those of `command_r7b` whose prompt may open the reasoning",
    ),
    "apertus": Entry(Format(ReasoningSyntax("<|inner_prefix|>", "<|inner_suffix|>")), "Apertus", ("apertus2509",)),
    "apriel": Entry(
        Format(
            ReasoningSyntax("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
            noise=("[END FINAL RESPONSE]",),
        ),
        "Apriel 1.5 and 1.6",
    ),
    "atem": Entry(_ATEM, "Muse Glimmer, Onyx", ("muse", "muse_glimmer", "musespark")),
    "seed_oss": Entry(Format(reasoning("seed:think", may_start_open=True)), "Seed-OSS"),
    "ernie45": Entry(
        Format(replace(_THINK, starts_open=True), content_open=("\n<response>\n",), noise=("\n</response>\n",)),
        "ERNIE 4.5 Thinking",
    ),
    "ernie55": Entry(Format(reasoning("ernie:think", may_start_open=True)), "ERNIE 5.5"),
    "hunyuan_a13b": Entry(Format(_THINK, content_open=("\n<answer>\n",), noise=("\n</answer>",)), "Hunyuan A13B"),
    "hy_v3": Entry(Format(_HUNYUAN_THINK), "Hunyuan 3", ("hunyuan",)),
    "hy_v4": Entry(Format(replace(_HUNYUAN_THINK, may_start_open=True)), "Hunyuan 4"),
    "k2_horizon": Entry(
        Format(
            reasoning(
                "ifm|think",
                starts_open=True,
                also_open=("<ifm|think_fast>", "<ifm|think_faster>"),
                also_close=("</ifm|think_fast>", "</ifm|think_faster>"),
            )
        ),
        "K2 Horizon",
    ),
    "granite": Entry(
        Format(
            ReasoningSyntax(
                "Here is my thought process:\n",
                "\nHere is my response:\n",
                also_open=("Here's my thought process:",),
                also_close=("Here's my response:",),
            )
        ),
        "Granite 3.2",
    ),
    "kimi": Entry(Format(ReasoningSyntax("◁think▷", "◁/think▷")), "Kimi VL Thinking"),
    "plamo3": Entry(_PLAMO3, "PLaMo 3"),
    "inkling": Entry(replace(_INKLING, calls=()), "Inkling"),
    "beam": Entry(replace(_BEAM, calls=()), "Beam"),
    "ergo": Entry(Format(ReasoningSyntax("<ctrl1>", "<ctrl2>"), end=("<ctrl100>",)), "Ergo"),
    "minimax_m2_append_think": Entry(
        Format(), "MiniMax M2, with its reasoning left in the content", ("minimax-append-think",)
    ),
}
