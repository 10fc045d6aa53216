"""The built-in formats. A new model is a new entry here, and no code anywhere."""

from dataclasses import dataclass, replace
from typing import Any

from unspool.formats.arguments import Brace, HeaderJson, JsonObject, NestedXml, NoArguments, Pythonic, Tagged
from unspool.formats.format import Format
from unspool.formats.syntax import CallSyntax, Channels, ReasoningSyntax


@dataclass(frozen=True)
class Entry:
    """`aliases` are the names that vLLM's and SGLang's parser flags have for the format.

    `model_type` is set for models whose vocabulary still has the tokens of a format that they no longer write.
    """

    format: Format
    models: str
    aliases: tuple[str, ...] = ()
    model_type: str | None = None


def _calls(*syntaxes: CallSyntax, **rest: Any) -> Format:
    return Format(calls=syntaxes, **rest)


def _reasoning(open: str, close: str, starts_open: bool = False, **rest: Any) -> Format:
    return Format(reasoning=ReasoningSyntax(open, close, starts_open), **rest)


def _json_list(open: str, close: str = "", keys: JsonObject | None = None) -> CallSyntax:
    return CallSyntax(keys or JsonObject(), open=open + "[", separator=", ", close="]" + close)


def _python_list(open: str = "", close: str = "") -> CallSyntax:
    return CallSyntax(Pythonic(), head="{name}", open=open + "[", separator=", ", close="]" + close)


def _invokes(section: str, prefix: str, argument: str = 'parameter name="{key}"', string_type: str = "") -> Format:
    call = CallSyntax(
        Tagged(f"<{prefix}{argument}>", f"</{prefix}parameter>\n", string_type=string_type),
        open=f"<{section}>\n",
        head=f'<{prefix}invoke name="{{name}}">\n',
        tail=f"</{prefix}invoke>\n",
        close=f"</{section}>",
    )
    return _calls(call, replace(call, arguments=NoArguments(), head=f'<{prefix}invoke name="{{name}}"/>\n', tail=""))


def _dsml(section: str, gap: str = "") -> Format:
    prefix = "｜DSML｜" + gap
    calls = _invokes(prefix + section, prefix, 'parameter name="{key}" string="{type}"', "true").calls
    return _calls(replace(calls[0], arguments=HeaderJson()), *calls)


def _deepseek(head: str, tail: str = "") -> CallSyntax:
    head, tail = "<｜tool▁call▁begin｜>" + head, tail + "<｜tool▁call▁end｜>"
    return CallSyntax(HeaderJson(), head, tail, open="<｜tool▁calls▁begin｜>", close="<｜tool▁calls▁end｜>")


_LLAMA_JSON = JsonObject(arguments_keys=("parameters", "arguments"))
_COHERE_JSON = JsonObject("tool_name", ("parameters",), "tool_call_id")
_COHERE_WRAPPERS: dict[str, Any] = {
    "content_open": ("<|START_RESPONSE|>", "<|START_TEXT|>"),
    "noise": ("<|END_RESPONSE|>", "<|END_TEXT|>"),
}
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

CALLS: dict[str, Entry] = {
    "hermes": Entry(
        _calls(CallSyntax(JsonObject(), head="<tool_call>\n", tail="\n</tool_call>")),
        "Hermes 2 and 3, Qwen2.5, Qwen3, QwQ, Granite 4, MiMo-VL",
        ("qwen", "qwen25", "qwen3_json", "granite4", "ripple", "trinity"),
    ),
    "qwen3_coder": Entry(
        _calls(
            CallSyntax(
                Tagged("<parameter={key}>", "</parameter>\n", padding="\n"),
                open="<tool_call>\n",
                head="<function={name}>\n",
                tail="</function>\n",
                close="</tool_call>",
            )
        ),
        "Qwen3-Coder, Qwen3.5 and later, Nemotron 3, Step 3.5",
        ("qwen3_xml", "qwen4", "step3p5", "step5", "granite_toolcall_parser", "nanbeige"),
    ),
    "llama3_json": Entry(
        _calls(
            CallSyntax(_LLAMA_JSON, separator="; "),
            CallSyntax(_LLAMA_JSON, open="<|python_tag|>", separator="; "),
            CallSyntax(Pythonic(), open="<|python_tag|>", head="{name}.call", separator="; "),
            _json_list("", keys=_LLAMA_JSON),
        ),
        "Llama 3.1 to 3.3, Llama 4",
        ("llama3", "llama4_json"),
    ),
    "pythonic": Entry(
        _calls(_python_list(), _python_list("<|python_start|>", "<|python_end|>"), _python_list("<|python_tag|>")),
        "Llama 3.2, Llama 4, Gemma 3, ToolACE",
        ("llama4_pythonic",),
    ),
    "mistral": Entry(
        _calls(
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}[ARGS]"),
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]"),
            CallSyntax(HeaderJson(), head="[TOOL_CALLS]{name}"),
            _json_list("[TOOL_CALLS]"),
            CallSyntax(JsonObject(), head="[TOOL_CALLS]"),
            call_id="{random:9}",
        ),
        "Mistral, Ministral, Devstral, Magistral",
    ),
    "deepseek_v3": Entry(
        _calls(
            _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```"), _deepseek("function<｜tool▁sep｜>{name}\n")
        ),
        "DeepSeek V3, R1, R1 distills",
    ),
    "deepseek_v31": Entry(_calls(_deepseek("{name}<｜tool▁sep｜>")), "DeepSeek V3.1"),
    "deepseek_v32": Entry(_dsml("function_calls"), "DeepSeek V3.2", model_type="deepseek_v32"),
    "deepseek_v4": Entry(_dsml("tool_calls"), "DeepSeek V4", model_type="deepseek_v4"),
    "deepseek_v41": Entry(_dsml("calls", gap=" "), "DeepSeek V4.1", model_type="deepseek_v41"),
    "glm45": Entry(
        _calls(
            CallSyntax(
                Tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n"),
                head="<tool_call>{name}\n",
                tail="</tool_call>",
            )
        ),
        "GLM 4.5 and later, Ling 3, Laguna",
        ("glm", "glm47", "poolside_v1", "ling3", "flint"),
    ),
    "kimi_k2": Entry(
        _calls(
            _KIMI_K2,
            replace(_KIMI_K2, head=_KIMI_K2.head.replace("functions.", "")),
            replace(_KIMI_K2, head=_KIMI_K2.head.replace(":{id}", "")),
            call_id="functions.{name}:{index}",
        ),
        "Kimi K2",
    ),
    "kimi_k3": Entry(_calls(_KIMI_K3_JSON_BLOCK, _KIMI_K3, **_KIMI_K3_WRAPPERS), "Kimi K3"),
    "minimax_m2": Entry(_invokes("minimax:tool_call", ""), "MiniMax M2"),
    "minimax_m3": Entry(
        _calls(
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
        _calls(CallSyntax(Brace('<|"|>'), "<|tool_call>call:{name}", "<tool_call|>"), end=("<|tool_response>",)),
        "Gemma 4",
    ),
    "functiongemma": Entry(
        _calls(
            CallSyntax(Brace("<escape>", quotes_all=True), "<start_function_call>call:{name}", "<end_function_call>")
        ),
        "FunctionGemma",
    ),
    "harmony": Entry(_HARMONY, "gpt-oss", ("openai", "gpt-oss")),
    "atem": Entry(
        replace(_ATEM, calls=_invokes("atem:function_calls", "atem:").calls),
        "Muse Glimmer, Onyx",
        ("muse", "muse_glimmer", "musespark"),
    ),
    "functools": Entry(_calls(_json_list("functools")), "Phi-4 mini, FireFunction v2", ("phi4_mini_json",)),
    "xlam": Entry(_calls(_json_list("")), "xLAM"),
    "granite": Entry(_calls(_json_list("<|tool_call|>"), _json_list("<tool_call>")), "Granite 3"),
    "granite_20b_fc": Entry(_calls(CallSyntax(JsonObject(), head="<function_call> ")), "Granite 20B function calling"),
    "hunyuan_a13b": Entry(_calls(_json_list("<tool_calls>", "</tool_calls>")), "Hunyuan A13B, Apriel 1.5 and 1.6"),
    "apertus": Entry(
        _calls(_json_list("<|tools_prefix|>", "<|tools_suffix|>", JsonObject(name_key=""))), "Apertus", ("apertus2509",)
    ),
    "command_r7b": Entry(
        _calls(_json_list("<|START_ACTION|>", "<|END_ACTION|>", _COHERE_JSON), **_COHERE_WRAPPERS),
        "Command R7B, Command A, Cohere2 MoE",
        ("cohere_command3", "cohere_command4"),
    ),
    "command_r_plus": Entry(_calls(_json_list("Action:\n```json\n", "\n```", _COHERE_JSON)), "Command R+"),
    "gigachat3": Entry(
        _calls(
            CallSyntax(JsonObject(), head="<|message_sep|>\n\nfunction call<|role_sep|>\n"), end=("<|message_sep|>",)
        ),
        "GigaChat 3",
    ),
    "functionary_v32": Entry(
        _calls(CallSyntax(HeaderJson(), head=">>>{name}\n"), content_open=(">>>all\n",)), "Functionary 3.2"
    ),
    "minicpm5": Entry(
        _calls(
            CallSyntax(
                Tagged('<param name="{key}">', "</param>", cdata=True), '<function name="{name}">', "</function>"
            )
        ),
        "MiniCPM5",
    ),
    "lfm2": Entry(_calls(_python_list("<|tool_call_start|>", "<|tool_call_end|>")), "LFM2, LFM2.5"),
}

REASONING: dict[str, Entry] = {
    "think": Entry(
        _reasoning("<think>\n", "\n</think>"),
        "Qwen3, GLM, Kimi K2, DeepSeek V3.1 and later, and most others",
        (
            *("qwen3", "glm45", "glm47", "kimi_k2", "deepseek_v3", "deepseek_v4", "deepseek_v41", "nemotron_v3"),
            *("nemotron_3", "mimo", "poolside_v1", "ling3", "granite_thinking_parser", "dots", "nanbeige", "interns1"),
            *("qwen4", "flint", "xing4_0", "gigachat4", "ripple", "olmo3", "holo2", "zaya", "iquest_q1"),
        ),
    ),
    "deepseek_r1": Entry(
        _reasoning("<think>\n", "\n</think>", starts_open=True),
        "DeepSeek R1, QwQ, Qwen3 Thinking, MiniMax M2, Step 3",
        ("qwen3-thinking", "minimax_m2", "minimax", "step3", "step3p5", "step5", "gigachat35"),
    ),
    "mistral": Entry(_reasoning("[THINK]", "[/THINK]"), "Magistral, Ministral 3"),
    "gemma4": Entry(_reasoning("<|channel>thought\n", "<channel|>"), "Gemma 4"),
    "harmony": Entry(_HARMONY, "gpt-oss", ("openai_gptoss", "gpt-oss")),
    "kimi_k3": Entry(_reasoning("<|open|>think<|sep|>", "<|close|>think<|sep|>", **_KIMI_K3_WRAPPERS), "Kimi K3"),
    "minimax_m3": Entry(_reasoning("<mm:think>", "</mm:think>"), "MiniMax M3"),
    "command_r7b": Entry(
        _reasoning("<|START_THINKING|>", "<|END_THINKING|>", **_COHERE_WRAPPERS),
        "Command R7B, Command A, Cohere2 MoE",
        ("cohere_command3", "cohere_command4"),
    ),
    "apertus": Entry(_reasoning("<|inner_prefix|>", "<|inner_suffix|>"), "Apertus", ("apertus2509",)),
    "apriel": Entry(
        _reasoning("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", noise=("[END FINAL RESPONSE]",)),
        "Apriel 1.5 and 1.6",
    ),
    "atem": Entry(_ATEM, "Muse Glimmer, Onyx", ("muse", "muse_glimmer", "musespark")),
}
