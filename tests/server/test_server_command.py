import pytest
from typer.testing import CliRunner

from outrider.cli import app


@pytest.fixture
def serve(monkeypatch, llama):
    """The options and settings that a command line would start a server with."""
    started = []
    monkeypatch.setattr("outrider.server.run.run", lambda *arguments: started.extend(arguments))

    def invoke(*flags, **environment):
        environment = {"OUTRIDER_API_KEY": None, "VLLM_API_KEY": None} | environment
        arguments = ["serve", str(llama), *flags]
        CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        return started

    return invoke


def test_the_defaults_are_private(serve):
    _, settings = serve()
    assert (settings.host, settings.port, settings.allowed_origins) == ("127.0.0.1", 8000, [])


def test_a_command_line_written_for_vllm(serve, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    options, settings = serve(
        "--max-num-seqs=3",
        "--served-model-name=alias",
        f"--chat-template={template}",
        "--enable-auto-tool-choice",
        "--tool-call-parser=llama3_json",
        '--allowed-origins=["http://localhost:1", "http://localhost:2"]',
        VLLM_API_KEY="key",
    )
    assert (options.max_num_seqs, settings.served_model_names) == (3, ["alias"])
    assert (settings.chat_template, settings.tool_call_parser) == ("{{ messages }}", "llama3_json")
    assert (settings.api_keys, len(settings.allowed_origins)) == (["key"], 2)


def test_a_passphrase_in_the_environment_is_one_key(serve):
    assert serve(OUTRIDER_API_KEY="a long phrase")[1].api_keys == ["a long phrase"]


@pytest.mark.parametrize("flag", ["--api-key=", "--chat-template=missing.jinja"])
def test_a_bad_flag_is_named(serve, flag):
    with pytest.raises(ValueError, match=flag.partition("=")[0]):
        serve(flag)
