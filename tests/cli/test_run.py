"""`regionops run` with commands. What it replaces in a Python is tested in `tests/compat/test_install.py`."""

import os
import py_compile
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipapp
from pathlib import Path

import pytest

import regionops
from regionops.cli import programs, unreached
from regionops.cli.errors import CommandError
from tests.support.marks import on_linux, on_posix

pytestmark = on_posix

RUN = [sys.executable, "-m", "regionops", "run"]
TRAIN = "import sys, dcn_v2; print(dcn_v2.__spec__.origin, *sys.argv[1:]); sys.exit(3)\n"
REPLACED = "regionops run: replaced dcn_v2 with regionops.compat.dcn_v2\n"


@pytest.fixture(autouse=True)
def project(monkeypatch, tmp_path):
    """An empty working directory, and a `PATH` that has its `bin` and the system's, but not this environment's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    monkeypatch.setenv("PYTHONPATH", str(Path(regionops.__file__).parents[1]))


def write(name, text, mode=0o644):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return str(path)


def run(*command):
    done = subprocess.run([*RUN, *command], capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout, done.stderr


def find(word):
    return programs.find(word, os.environ["PATH"])


class TestCommands:
    @pytest.mark.parametrize(
        "command",
        ["python -u train.py", "yolo", "bash train.sh", "./train.sh", "-- plain.sh", "app", "app.pyz", "bare"],
    )
    def test_arguments_status_and_stand_ins(self, command):
        for name in "train.py", "app/__main__.py", "bare":
            write(name, TRAIN)
        zipapp.create_archive("app")
        write("bin/yolo", f"#!{sys.executable}\n{TRAIN}", 0o755)
        write("yolo/model.py", "")
        write("train.sh", '#!/bin/sh\nPYTHONPATH=lib:$PYTHONPATH python train.py "$@"', 0o755)
        write("plain.sh", 'python train.py "$@"', 0o755)
        done = run(*command.split(), "-m", "--", "two  words", "-h")
        assert done == (3, "regionops.compat.dcn_v2 -m -- two  words -h\n", REPLACED)

    def test_the_order_of_a_path_that_has_this_environment_is_kept(self, monkeypatch):
        write("bin/python", '#!/bin/sh\necho "$PATH"', 0o755)
        assert run("python", "-c", "import sys; print(sys.prefix)") == (0, f"{sys.prefix}\n", "")
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{sysconfig.get_path('scripts')}")
        assert run("python") == (0, f"{os.environ['PATH']}\n", "")

    def test_within_itself(self):
        write("train.py", TRAIN)
        assert run(*RUN, "train.py") == (3, "regionops.compat.dcn_v2\n", REPLACED)

    def test_closed_stderr_leaves_stdout_alone(self):
        write("train.py", TRAIN)
        assert run("sh", "-c", "python train.py 2>&-") == (3, "regionops.compat.dcn_v2\n", "")

    def test_pytest(self):
        write("test_model.py", "import dcn_v2\ndef test(): assert dcn_v2.__spec__.origin == 'regionops.compat.dcn_v2'")
        status, output, _ = run("pytest", "-q", "-W", "error")
        assert status == 0 and "1 passed" in output

    @pytest.mark.slow
    def test_each_rank_of_torchrun(self):
        write("train.py", "import torchvision")
        status, _, errors = run("torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "train.py")
        assert status == 0 and errors.count("replaced torchvision's region operators") == 2


class TestSignals:
    @pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGPIPE"])
    @pytest.mark.usefixtures("heeding_ctrl_c")
    def test_a_signal_ends_the_command(self, name):
        with subprocess.Popen([*RUN, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            process.stdin.write(b"started\n")
            assert process.stdout.readline() == b"started\n"
            process.send_signal(signal.Signals[name])
            assert process.wait(60) == -signal.Signals[name]

    @on_linux
    def test_the_same_are_ignored_and_blocked_as_without_us(self):
        show, without_hangup = ["grep", "^Sig[IB]", "/proc/self/status"], ["sh", "-c", 'trap "" HUP; exec "$@"', "sh"]
        plain = subprocess.check_output([*without_hangup, *show])
        assert b"SigIgn" in plain and subprocess.check_output([*without_hangup, *RUN, *show]) == plain


class TestFirstWord:
    @pytest.mark.parametrize(
        ("word", "text", "mode"),
        [
            ("./train.py", "#!/usr/bin/python2", 0o755),
            ("./train", "#!/usr/bin/env python3", 0o644),
            ("train", "#!/usr/bin/env python3", 0o755),
            ("./train", "import sys", 0o755),
            ("-train", "", 0o644),
        ],
    )
    def test_scripts_for_this_python(self, word, text, mode):
        write(word, text, mode)
        assert find(word) is None

    def test_archive_and_bytecode_with_no_extension(self):
        py_compile.compile(write("app/__main__.py", ""), "bytecode")
        zipapp.create_archive("app", "archive")
        assert (find("bytecode"), find("archive")) == (None, None)

    def test_programs(self):
        other, tool = write("other/yolo", "#!/other/python", 0o755), write("bin/tool.py", "#!/other/python", 0o755)
        write("train", "#!/python-3/bin/bash", 0o755)
        assert [*map(find, [other, "tool.py", "train", sys.executable])] == [other, tool, "./train", sys.executable]

    @pytest.mark.parametrize("local", ["yolo", "yolo/__main__.py"])
    def test_two_meanings(self, local):
        command = write("bin/yolo", "#!/bin/sh", 0o755)
        write(local, "")
        with pytest.raises(CommandError, match=rf"yolo could be \./yolo or {command}"):
            find("yolo")
        assert (find("./yolo"), find(command)) == (None, command)

    @pytest.mark.parametrize(
        ("word", "status", "message"),
        [
            ("", 1, "name a script or a command"),
            ("lost", 127, "there is no file lost, and no such command on PATH"),
            ("LIB=/lib", 127, "LIB=/lib is not a command; set variables before `regionops run`"),
            ("./lost", 127, "there is no file ./lost\n"),
            ("yolo", 126, "the folder yolo has no __main__.py, and there is no command yolo on PATH"),
            ("train.sh", 126, "train.sh is not executable; use chmod +x, or write: regionops run bash train.sh"),
            ("./crlf.sh", 126, r"cannot run ./crlf.sh: its first line, '#!/bin/sh\r', names an interpreter that"),
            ("./data", 126, "cannot run ./data: Exec format error"),
        ],
    )
    def test_refusals(self, word, status, message):
        write("yolo/model.py", "")
        write("train.sh", "echo")
        write("crlf.sh", "#!/bin/sh\r\necho\r\n", 0o755)
        write("data", "\0\1", 0o755)
        got, output, errors = run(word)
        assert (got, output, errors.count("\n")) == (status, "", 1) and errors.startswith(f"regionops run: {message}")


class TestUnreached:
    @pytest.mark.parametrize(
        ("line", "warning"),
        [
            ("export PYTHONPATH=$(pwd)", "overwrites PYTHONPATH"),
            ("PYTHONPATH=. python train.py  # not $PYTHONPATH", "overwrites PYTHONPATH"),
            ("unset CC PYTHONPATH", "unsets PYTHONPATH"),
            ("env -i python train.py", "unsets PYTHONPATH"),
            ("python3.12 -I train.py", "starts Python with -I"),
            ("/venv/bin/python -X dev -Wignore -uE train.py", "starts Python with -E"),
            ("python -u -S -m train", "starts Python with -S"),
            ('PYTHONPATH="$(cd ..; pwd)":$PYTHONPATH \\', None),
            ("export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}lib", None),
            ("# export PYTHONPATH=.", None),
            ("OLD_PYTHONPATH=lib", None),
            ("PYTHONPATH=. regionops run train.py", None),
            ("python -u train.py -E 3", None),
            ("python -m train -I images", None),
            ("python -Wignore::ImportWarning train.py", None),
        ],
    )
    def test_lines_of_a_script(self, line, warning):
        write("train.sh", f"set -e\n{line}\n")
        found = [each.partition(",")[0] for each in unreached.warnings_for(["/bin/bash", "train.sh"])]
        assert found == ([f"line 2 of train.sh {warning}"] if warning else [])

    @pytest.mark.parametrize(
        ("command", "place"),
        [
            ("./train", "line 2 of ./train"),
            ("/bin/bash -e train", "line 2 of train"),
            ("/bin/nohup bash train.sh", "line 2 of train.sh"),
            ("/bin/env PYTHONPATH=. yolo", "the command"),
            ("./yolo", "line 1 of ./yolo"),
        ],
    )
    def test_where_it_looks(self, command, place):
        for name in "train", "train.sh":
            write(name, "#!/usr/bin/env bash\nPYTHONPATH=.")
        write("yolo", "#!/venv/bin/python -E\nPYTHONPATH=1")
        (warning,) = unreached.warnings_for(command.split())
        assert warning.startswith(f"{place} ")

    def test_the_command_still_runs(self):
        said = "regionops run: the command starts Python with -I, so nothing is replaced in it; leave that option out\n"
        assert run("python", "-I", "-c", "print(1)") == (0, "1\n", said)


class TestOtherPythons:
    def check(self, python, reason):
        """It says why once, and runs as it would without us: with or without a `sitecustomize` of the user's."""
        write("own/sitecustomize.py", "print('own')")
        show = [python, "-B", "-c", "import sys; print(sys.path)"]
        for folder in "own", "none":
            plain = subprocess.check_output(show, env=os.environ | {"PYTHONPATH": folder}, text=True)
            # Our folder is first, and this package's, which is for `regionops run` itself, second.
            status, output, errors = run("sh", "-c", f'PYTHONPATH=${{PYTHONPATH%%:*}}:{folder} "$@"', "sh", *show)
            assert (status, output) == (0, plain) and output.startswith("own") == (folder == "own")
            assert errors.count("\n") == 1 and f", which {reason}" in errors

    def test_one_without_regionops(self):
        venv.create("bare", symlinks=True)
        self.check("bare/bin/python", "does not have regionops")

    def test_one_with_another_release_starts_that(self):
        venv.create("other", symlinks=True)
        package = next(Path("other").glob("lib/*/site-packages")) / "regionops"
        write(package / "__init__.py", "")
        self.check("other/bin/python", "cannot start its regionops (FileNotFoundError")
        write(package / "cli/startup/__init__.py", "def start(): print('other release')")
        assert run("sh", "-c", "PYTHONPATH=${PYTHONPATH%%:*} other/bin/python -c ''") == (0, "other release\n", "")

    @pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
    def test_an_old_one(self, version):
        from_pyenv = Path(os.getenv("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
        python = next(from_pyenv, None) or shutil.which(f"python{version}")
        if python is None:
            pytest.skip(f"needs Python {version}")
        self.check(python, "is older than 3.10")
