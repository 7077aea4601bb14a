def test_an_idle_run_imports_nothing_heavy_and_starts_no_process(pytester, run_pytest):
    pytester.makepyfile(
        watcher="""
        import sys
        started = []
        STARTS = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec")
        sys.addaudithook(lambda event, args: started.append(args) if event in STARTS else None)
        """,
        test_mine="""
        import sys, watcher

        def test_idle(request):
            assert not {"torch", "numpy", "jinja2", "msgspec", "psutil", "pytest_amdgpu.session"} & sys.modules.keys()
            assert not watcher.started
            assert not [name for name in request.fixturenames if "amd" in name]
        """,
    )
    result = run_pytest("-p", "watcher", "-p", "no:benchmark", "-p", "no:html", "-p", "no:metadata", "-p", "no:xdist")
    result.assert_outcomes(passed=1)
    assert "amdgpu:" not in result.stdout.str()
    assert not (pytester.path / "amd-report").exists()
