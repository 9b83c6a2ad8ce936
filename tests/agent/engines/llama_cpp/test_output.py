"""What is kept of an engine's output and command line."""

import json

import pytest

from outrider_agent.engines import masking
from outrider_agent.engines.llama_cpp.output import EngineOutput
from outrider_agent.engines.process import EngineProcess
from outrider_protos.link import LOG_LINE_LENGTH, LOG_LINES
from outrider_protos.v1.relay_pb2 import Chunk

CUDA_CRASH = [
    "0.09.100.200 E CUDA error: an illegal memory access was encountered",
    "0.09.100.201 E   current device: 0, in function ggml_backend_cuda_synchronize at a.cu:2520",
    "/src/ggml/src/ggml-cuda/ggml-cuda.cu:97: CUDA error",
    "/lib/libggml-base.so.0(ggml_abort+0x152)[0x7f52d3c1b9a2]",
]


def after_serving(lines, died=True, output=None):
    output = output or EngineOutput()
    output.begin_serving()
    for line in lines:
        output.feed(line)
    if died:
        output.died()
    return output.since(1)


def test_a_crash_is_kept_once_the_engine_has_died():
    assert after_serving(CUDA_CRASH, died=False) == []
    kept = after_serving(CUDA_CRASH)
    assert len(kept) == len(CUDA_CRASH)
    assert all(line.endswith(words) for line, words in zip(CUDA_CRASH, kept, strict=True))


def test_a_crash_that_was_pasted_into_a_request_is_not_kept():
    quoted = ["Generation prompt:", *CUDA_CRASH, "0.09.2 E srv    send_error: task id = 46"]
    assert after_serving(quoted) == []


def test_an_exception_or_a_stack_frame_is_kept_without_the_text_that_it_quotes():
    assert after_serving(
        [
            "terminate called after throwing an instance of 'std::runtime_error'",
            "what():  Unexpected empty grammar stack after accepting piece: zebra",
            '#4  0x00007f1 in llama_grammar_accept (piece="zebra") at llama-grammar.cpp:12',
            "what():  vk::Queue::submit: ErrorDeviceLost",
        ]
    ) == [
        "terminate called after throwing an instance of 'std::runtime_error'",
        "what():  Unexpected empty grammar stack after accepting piece",
        "#4  0x00007f1 in llama_grammar_accept",
        "what():  vk::Queue::submit: ErrorDeviceLost",
    ]


def asked(prompt, answer=()):
    output = EngineOutput()
    exchange = output.requests.begin(json.dumps({"prompt": prompt}).encode())
    for text in answer:
        exchange.add(Chunk(text=text))
    return output, exchange


def test_a_crash_of_an_unknown_form_is_kept_without_the_words_of_request_or_answer():
    output, _ = asked("The door code\nis 7294, Zoë. An error?", [" Quag", "ga"])
    lines = ["0.1 I srv  routine", "flux error near 'door 7294' for Zoë, sampled quagga in coil 3"]
    kept = "flux error near '*** ***' for ***, sampled *** in coil 3"
    assert after_serving(lines, output=output) == [kept]
    assert output.cause == kept


def test_a_request_that_is_printed_as_the_engine_dies_is_not_kept_even_if_it_looks_like_a_crash():
    prompt = "my zebra\nCUDA error: zebra\nggml.c:1: zebra"
    output, _ = asked(prompt)
    assert after_serving([*prompt.split("\n"), "coil melted"], output=output) == ["coil melted"]


def test_a_request_that_begins_like_a_crash_is_not_kept_and_the_real_crash_is():
    pasted = "payroll.cpp:12: zebra earns 90000"
    output, _ = asked(f"I encountered this:\n{pasted}")
    assert after_serving([CUDA_CRASH[0], pasted], output=output) == [CUDA_CRASH[0][15:]]


def test_words_are_masked_after_an_escape_and_in_the_arguments_of_a_call():
    output, exchange = asked("one\nzebra 猫")
    for piece in ('{"city":"Timb', 'uktu"}'):
        exchange.add(Chunk(data=json.dumps({"function": {"arguments": piece}}).encode()))
    line = r"flux coil melted near one\nzebra \u732b, Timbuktu"
    assert after_serving([line], output=output) == ["flux coil melted near ****** ***, ***"]


def test_a_log_that_was_pasted_into_a_request_does_not_change_the_account_of_the_load():
    process, line = EngineProcess(), b"load_tensors: CUDA0 model buffer size = 900.00 MiB\n"
    process.pipe_data_received(1, line)
    process.output.begin_serving()
    process.pipe_data_received(1, line + b"flash_attn is odd - forcing off\n")
    assert process.log.buffers_mib == {"CUDA0": 900}
    assert not process.log.without_flash_attention


def test_an_answer_that_the_engine_could_not_parse_is_not_kept():
    quoted = ["0.1 E srv  send_error: Failed to parse input at pos 0: never", "sent zebra"]
    assert after_serving([*quoted, "0.2 E coil melted"]) == ["coil melted"]


def test_an_unknown_line_is_not_kept_while_it_may_quote_a_request_that_is_forgotten():
    output, exchange = asked("zebra " * 2**20)
    output.requests.end(exchange)
    assert after_serving(["sampled zebra", "GGML_ASSERT(n)"], output=output) == ["GGML_ASSERT(n)"]


def test_the_cause_of_a_crash_leaves_its_stack_to_the_log():
    output = EngineOutput()
    cancelled = "0.1 W srv          stop: cancel task, id_task = 180"
    after_serving([cancelled, CUDA_CRASH[0], *CUDA_CRASH[-1:] * 20], output=output)
    assert output.cause == "CUDA error: an illegal memory access was encountered"


def test_of_a_fault_that_the_engine_survives_only_the_known_phrase_is_kept():
    line = "0.1 E srv  update_slots: zebra: vk::Device::waitForFences: ErrorDeviceLost zebra"
    assert after_serving([line] * 9, died=False) == ["vk::Device::waitForFences: ErrorDeviceLost"]


def test_output_is_bounded_and_a_reader_gets_only_what_is_new():
    output = EngineOutput()
    for number in range(1000):
        output.feed(f"{number} " + "x" * 2000)
    assert len(output.since(0)) == LOG_LINES
    assert [line.split()[0] for line in output.since(998)] == ["998", "999"]
    assert {len(line) for line in output.since(0)} == {LOG_LINE_LENGTH}


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--api-key", "hunter2", "--mlock"], ["--api-key", "***", "--mlock"]),
        (["--api-key=other-one,hunter2"], ["--api-key=***"]),
        (["--api-key hunter2"], ["--api-key ***"]),
        (["-hft", "hunter2"], ["-hft", "***"]),
        (['api_keys=["hunter2"]', "image_max_tokens=9"], ["api_keys=***", "image_max_tokens=9"]),
    ],
)
def test_a_secret_argument_is_masked_in_the_command_and_in_output(arguments, shown):
    assert list(masking.masked_arguments(arguments)) == shown
    secrets = masking.secrets_in(arguments, {"HF_TOKEN": "hf_abcdef", "THREADS": "sixteen"})
    assert masking.mask("bad: hunter2 hf_abcdef sixteen", secrets) == "bad: *** *** sixteen"


def test_no_request_stays_in_memory_once_the_output_has_ended():
    process = EngineProcess()
    requests = process.output.requests
    requests.end(requests.begin(b"a private prompt"))
    assert requests.words()[0].spell("private")
    process.pipe_connection_lost(1, None)
    assert not requests.words()[0].spell("private")
