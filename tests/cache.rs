//! Finding NVRTC, and the cache under fire. Other processes are this program again, running only `child`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use grouptile::jit::{self, Cache, Nvrtc, Origin, Removed};
use grouptile::{Arch, Error};
use tempfile::{TempDir, tempdir};

const ARCH: Arch = Arch::Sm90;
const NOBODY: u32 = 65534;

/// A small kernel. If its name starts with `slow`, it calls a function between two `wgmma`s, which serialises them.
fn source(name: &str) -> String {
    const SERIALISED: &str = r#"float a = x[0], b = x[1], c = x[2], d = x[3];
        auto multiply = [&] {
            asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                         : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "l"(x));
        };
        asm volatile("wgmma.fence.sync.aligned;");
        multiply(), printf("x"), multiply();
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
        x[0] = a + b + c + d;"#;
    let body = if name.starts_with("slow") { SERIALISED } else { "x[0] = x[1] * x[2] + x[3];" };
    format!("extern \"C\" __global__ void {name}(float* x) {{ {body} }}")
}

/// Compiles the kernels that `KERNELS` names, and prints where each came from.
#[test]
#[ignore = "the other tests run it"]
fn child() {
    let Ok(names) = std::env::var("KERNELS") else { return };
    jit::search_also(std::env::var_os("SITE").into_iter().map(PathBuf::from).collect());
    match Nvrtc::get() {
        Ok(nvrtc) => println!("\nnvrtc {}", nvrtc.path().display()),
        Err(error) => return println!("\n{error:?}"),
    }
    std::thread::scope(|scope| {
        for _ in 0..std::env::var("THREADS").map_or(1, |count| count.parse().unwrap()) {
            scope.spawn(|| {
                for name in names.split_whitespace() {
                    let compiled = jit::compile(&source(name), ARCH).unwrap();
                    assert!(compiled.name() == name && compiled.cubin.starts_with(b"\x7fELF"));
                    println!("origin {:?}\ncubin {name} {}", compiled.origin, blake3::hash(&compiled.cubin));
                }
            });
        }
    });
}

/// A child with no cache, no home and no way to find NVRTC.
fn bare(kernels: &str) -> Command {
    // By this name, a child can run the program from a folder that its user may not enter.
    let mut command = Command::new("/proc/self/exe");
    command.args(["child", "--exact", "--ignored", "--nocapture"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.env_clear().env("KERNELS", kernels);
    command
}

fn homeless(kernels: &str) -> Command {
    let mut command = bare(kernels);
    command.env("GROUPTILE_NVRTC", Nvrtc::get().unwrap().path());
    command
}

fn job(dir: &Path, kernels: &str) -> Command {
    let mut command = homeless(kernels);
    command.env("GROUPTILE_CACHE_DIR", dir);
    command
}

struct Report {
    out: String,
    err: String,
}

impl Report {
    fn origins(&self) -> Vec<&str> {
        self.out.lines().filter_map(|line| line.strip_prefix("origin ")).collect()
    }

    #[track_caller]
    fn expect(&self, origins: &[&str], warning: Option<&str>) {
        assert_eq!(self.origins(), origins, "{}", self.out);
        assert_eq!(self.err.lines().count(), usize::from(warning.is_some()), "{}", self.err);
        assert!(self.err.contains(warning.unwrap_or("")), "{}", self.err);
    }
}

fn finish(child: Child) -> Report {
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{out}{err}");
    Report { out, err }
}

fn run(command: &mut Command) -> Report {
    finish(command.spawn().unwrap())
}

fn file(dir: &Path, name: &str, extension: &str) -> PathBuf {
    dir.join(format!("{}.{extension}", jit::key(&source(name), ARCH).unwrap()))
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Starts a job, and returns once it is about to compile.
fn compiling(dir: &Path, name: &str) -> Child {
    let mut child = job(dir, name).spawn().unwrap();
    while !file(dir, name, "lock").exists() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

/// A folder with NVRTC and its builtins in `inner`, and the path of that NVRTC.
fn install(inner: &str, place: fn(&Path, &Path)) -> (TempDir, PathBuf) {
    let (root, nvrtc) = (tempdir().unwrap(), Nvrtc::get().unwrap());
    let (lib, real, (major, minor)) = (root.path().join(inner), nvrtc.path().canonicalize().unwrap(), nvrtc.version());
    fs::create_dir_all(&lib).unwrap();
    let (builtins, library) = (format!("libnvrtc-builtins.so.{major}.{minor}"), format!("libnvrtc.so.{major}"));
    place(&real.with_file_name(&builtins), &lib.join(builtins));
    place(&real, &lib.join(&library));
    (root, lib.join(library))
}

/// Builds a stand-in for NVRTC in `dir`, which ends no compile until `together` have begun.
fn stand_in(dir: &Path, together: usize) -> PathBuf {
    let (source, library) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/nvrtc.c"), dir.join("libnvrtc.so"));
    let together = format!("-DTOGETHER={together}");
    run(Command::new("cc").args(["-shared", "-fPIC", "-DLOG=", &together, source, "-o"]).arg(&library));
    library
}

fn link(from: &Path, to: &Path) {
    symlink(from, to).unwrap();
}

fn copy(from: &Path, to: &Path) {
    fs::copy(from, to).unwrap();
}

#[test]
fn a_hit_is_quick_and_reports_what_the_compile_did() {
    let dir = tempdir().unwrap();
    let cache = Cache::at(dir.path().join("made/when/needed"));
    let cuda = "extern \"C\" __global__ void __launch_bounds__(1024, 2) heavy(volatile float* x) { float a[64];
        _Pragma(\"unroll\") for (int i = 0; i < 64; i++) a[i] = x[i];
        _Pragma(\"unroll\") for (int i = 0; i < 64; i++) x[i] = a[63 - i]; }";
    let [cold, warm] = [(); 2].map(|()| cache.compile(cuda, ARCH).unwrap());
    assert_eq!((cold.origin, warm.origin), (Origin::Compiled, Origin::Disk));
    assert_eq!((&cold.cubin, &cold.log, cold.resources), (&warm.cubin, &warm.log, warm.resources));
    assert!(warm.resources.registers == 32 && warm.resources.spill_bytes > 0, "{}", warm.log);
    let time = |_| {
        let start = Instant::now();
        cache.compile(cuda, ARCH).unwrap();
        start.elapsed()
    };
    assert!((0..20).map(time).min().unwrap() < Duration::from_millis(3));
}

#[test]
fn bad_text_and_bad_targets_are_errors_and_leave_no_file() {
    let dir = tempdir().unwrap();
    let error = |cuda, arch| Cache::at(dir.path()).compile(cuda, arch).unwrap_err();
    assert!(matches!(error("int x = missing;", ARCH), Error::Cuda(log) if log.contains("\"missing\" is undefined")));
    assert!(matches!(error("\0", ARCH), Error::Cuda(_)));
    assert!(matches!(error("", "sm_999".parse().unwrap()), Error::Unavailable(text) if text.contains("pip install")));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn threads_compile_once() {
    let report = run(homeless("k").env("THREADS", "64"));
    let mut origins = report.origins();
    origins.sort();
    assert_eq!(origins, [vec!["Compiled"], vec!["Memory"; 63]].concat());
}

#[test]
fn different_kernels_compile_side_by_side() {
    let dir = tempdir().unwrap();
    let nvrtc = stand_in(dir.path(), 4);
    let mut step = Command::new(env!("CARGO_BIN_EXE_grouptile"));
    step.args(["compile", "swiglu", "--step", "--arch", "sm_90a"]).stdout(Stdio::piped()).env("RAYON_NUM_THREADS", "4");
    let report = run(step.env("GROUPTILE_NVRTC", nvrtc).env("GROUPTILE_CACHE_DIR", dir.path()));
    assert!(report.out.matches("  miss  ").count() >= 4, "{}", report.out);
}

#[test]
fn serialised_wgmma_gives_one_warning_in_each_process() {
    let dir = tempdir().unwrap();
    for origin in ["Compiled", "Disk"] {
        let report = run(&mut job(dir.path(), "k slow_a slow_b slow_a"));
        report.expect(&[origin, origin, origin, "Memory"], Some("warning: slow_a will be slow: NVRTC"));
        assert!(
            report.err.contains("instructions due to ") && report.err.contains("GROUPTILE_NVRTC="),
            "{}",
            report.err
        );
    }
}

#[test]
fn processes_compile_once() {
    let dir = tempdir().unwrap();
    let children: Vec<_> = (0..64).map(|_| job(dir.path(), "k").spawn().unwrap()).collect();
    let mut origins: Vec<_> = children.into_iter().map(|child| finish(child).origins().concat()).collect();
    origins.sort();
    assert_eq!(origins, [vec!["Compiled"], vec!["Disk"; 63]].concat());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_killed_compiler_holds_nobody_up() {
    let dir = tempdir().unwrap();
    for round in 0..12 {
        let name = format!("k{round}");
        let mut victim = compiling(dir.path(), &name);
        let (waiter, start) = (job(dir.path(), &name).spawn().unwrap(), Instant::now());
        std::thread::sleep(Duration::from_millis(round * 10));
        victim.kill().unwrap();
        victim.wait().unwrap();
        let report = finish(waiter);
        assert!(report.origins().len() == 1 && report.err.is_empty() && start.elapsed().as_secs() < 40);
        assert_eq!(Cache::at(dir.path()).compile(&source(&name), ARCH).unwrap().origin, Origin::Disk);
    }
}

/// Four lanes of jobs share a cache too small for their kernels, so that a kill may fall while one is being compiled,
/// written, read or pruned, and while others wait for it.
#[test]
fn after_200_kills_at_random_moments_no_run_has_failed_hung_or_loaded_a_wrong_kernel() {
    const KILLS_A_LANE: usize = 50;
    let (dir, names) = (tempdir().unwrap(), ["a", "b", "c", "d"]);
    let cubins =
        |out: &str| out.lines().filter(|line| line.starts_with("cubin ")).map(str::to_owned).collect::<Vec<_>>();
    let right = cubins(&run(&mut job(dir.path(), &names.join(" "))).out);
    let limit = Cache::at(dir.path()).entries().unwrap()[0].bytes * 3 / 2;
    assert_eq!(right.len(), names.len());

    let lane = |seed| {
        let (mut random, mut names, mut kills, mut life) = (fastrand::Rng::with_seed(seed), names, 0, None);
        while kills < KILLS_A_LANE {
            random.shuffle(&mut names);
            let mut command = job(dir.path(), &names[..2].join(" "));
            let mut child = command.env("GROUPTILE_CACHE_LIMIT", limit.to_string()).spawn().unwrap();
            // A kill falls within the time that the last whole run took. One run in ten is left to finish, which it
            // must do well before it would give up on a lock.
            let doom = life.filter(|_| random.usize(..10) > 0).map(|life: Duration| life.mul_f64(random.f64()));
            let start = Instant::now();
            while child.try_wait().unwrap().is_none() && start.elapsed() < doom.unwrap_or(Duration::from_secs(40)) {
                std::thread::sleep(Duration::from_millis(1));
            }
            child.kill().unwrap();
            let output = child.wait_with_output().unwrap();
            let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            let loaded = cubins(&out);
            assert!(err.is_empty() && loaded.iter().all(|cubin| right.contains(cubin)), "{out}{err}");
            if doom.is_some() && output.status.signal() == Some(9) {
                kills += 1;
            } else {
                assert!(output.status.success() && loaded.len() == 2, "{}: {out}", output.status);
                life = Some(start.elapsed());
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || lane(seed)))));

    let cache = Cache::at(dir.path());
    assert!(cache.entries().unwrap().iter().all(|entry| names.contains(&entry.name.as_str())));
    assert_eq!(cubins(&run(&mut job(dir.path(), &names.join(" "))).out), right);
    cache.clear().unwrap();
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn damaged_entries_are_rebuilt_and_the_log_says_why() {
    let dir = tempdir().unwrap();
    let logged = |name| run(job(dir.path(), name).env("GROUPTILE_LOG", "1"));
    logged("other").expect(&["Compiled"], Some("grouptile: compiled other for sm_90a in "));
    logged("k").expect(&["Compiled"], Some(&format!("key {} (absent)", jit::key(&source("k"), ARCH).unwrap())));
    let [sound, other] = ["k", "other"].map(|name| fs::read(file(dir.path(), name, "kernel")).unwrap());
    let mut altered = sound.clone();
    altered[sound.len() / 2] ^= 1;
    for bytes in [&[], &sound[..sound.len() - 1], &altered, &other] {
        fs::write(file(dir.path(), "k", "kernel"), bytes).unwrap();
        assert!(Cache::at(dir.path()).entries().unwrap().iter().any(|entry| entry.name == "(damaged)"));
        logged("k").expect(&["Compiled"], Some("(damaged)"));
        logged("k").expect(&["Disk"], None);
    }
}

#[test]
fn a_read_only_copy_gives_another_user_hits_and_one_warning() {
    let (built, copied) = (tempdir().unwrap(), tempdir().unwrap());
    run(&mut job(built.path(), "old"));
    copy(&file(built.path(), "old", "kernel"), &file(copied.path(), "old", "kernel"));
    chmod(&file(copied.path(), "old", "kernel"), 0o444);
    chmod(copied.path(), 0o555);
    // Permissions do not stop root, and the user who replaces it needs an NVRTC that it can read.
    let (root, library) = install("", copy);
    chmod(root.path(), 0o755);
    let reader = |kernels| {
        let mut command = job(copied.path(), kernels);
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        run(command.env("GROUPTILE_NVRTC", &library))
    };
    reader("old").expect(&["Disk"], None);
    reader("a b a old").expect(&["Compiled", "Compiled", "Memory", "Disk"], Some("Permission denied"));
    chmod(copied.path(), 0o755);
}

#[test]
fn a_write_that_fails_half_way_gives_one_warning_and_leaves_no_file() {
    // A limit on the size of files stands in for a full disk, which only root could mount.
    let (dir, program) = (tempdir().unwrap(), std::env::current_exe().unwrap());
    let plain = job(dir.path(), "a b a");
    let mut limited = Command::new("/bin/sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 2; exec \"$@\"", "sh"]).arg(program).args(plain.get_args());
    limited.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let report = run(limited.stdout(Stdio::piped()).stderr(Stdio::piped()));
    report.expect(&["Compiled", "Compiled", "Memory"], Some("cannot write to"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_job_goes_on_without_a_home_a_folder_or_a_lock() {
    let (dir, origins) = (tempdir().unwrap(), ["Compiled", "Compiled", "Memory"]);
    run(&mut homeless("a b a")).expect(&origins, Some("no home"));
    fs::write(dir.path().join("file"), "").unwrap();
    run(&mut job(&dir.path().join("file/cache"), "a b a")).expect(&origins, Some("cannot create"));
    fs::create_dir(file(dir.path(), "a", "lock")).unwrap();
    run(&mut job(dir.path(), "a b a")).expect(&origins, Some("cannot lock"));
    run(&mut job(dir.path(), "a b")).expect(&["Disk", "Disk"], None);
}

#[test]
fn a_job_goes_on_when_its_folder_vanishes() {
    let dir = tempdir().unwrap();
    let child = compiling(&dir.path().join("cache"), "k");
    fs::rename(dir.path().join("cache"), dir.path().join("gone")).unwrap();
    let report = finish(child);
    assert!(report.origins() == ["Compiled"] && report.err.lines().count() <= 1, "{}", report.err);
}

#[test]
fn what_others_can_write_to_is_trusted_only_by_name() {
    let home = tempdir().unwrap();
    let dir = home.path().join(".cache/grouptile");
    let by_default = || run(homeless("k").env("HOME", home.path()));
    by_default().expect(&["Compiled"], None);
    run(homeless("k").env("XDG_CACHE_HOME", home.path().join(".cache"))).expect(&["Disk"], None);
    chmod(&file(&dir, "k", "kernel"), 0o666);
    by_default().expect(&["Compiled"], None);
    for mode in [0o770, 0o707] {
        chmod(&dir, mode);
        by_default().expect(&["Compiled"], Some("another user"));
        run(&mut job(&dir, "k")).expect(&["Disk"], None);
    }
    if is_root() {
        chmod(&dir, 0o700);
        chown(&dir, Some(NOBODY), None).unwrap();
        by_default().expect(&["Compiled"], Some("another user"));
    }
}

#[test]
fn the_least_recently_used_go_first_and_only_our_files_go() {
    let temporary = tempdir().unwrap();
    let (dir, cache) = (temporary.path(), Cache::at(temporary.path()));
    let names = || cache.entries().unwrap().into_iter().map(|entry| entry.name).collect::<Vec<_>>();
    let age = |path: PathBuf, hours: u64| {
        let file = File::options().create(true).append(true).open(path).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(3600 * hours)).unwrap();
    };
    run(job(dir, "a b c").env("GROUPTILE_CACHE_LIMIT", "lots")).expect(&["Compiled"; 3], Some("not a size"));
    for (name, extension, hours) in [("a", "kernel", 5), ("b", "kernel", 4), ("c", "kernel", 3), ("x", "ab.tmp", 2)] {
        age(file(dir, name, extension), hours);
    }
    for foreign in [dir.join("notes.kernel"), file(dir, "a", "cubin")] {
        age(foreign, 9);
    }
    assert_eq!(names(), ["c", "b", "a"]);
    let size = cache.entries().unwrap()[0].bytes;
    run(job(dir, "a d").env("GROUPTILE_CACHE_LIMIT", (size * 7 / 2).to_string())).expect(&["Disk", "Compiled"], None);
    assert_eq!(names(), ["d", "a", "c"]);
    assert!(!file(dir, "x", "ab.tmp").exists());
    assert_eq!(cache.prune(size * 5 / 2).unwrap(), Removed { entries: 1, bytes: size });
    age(file(dir, "x", "lock"), 0);
    assert_eq!(cache.clear().unwrap().entries, 2);
    assert_eq!(fs::read_dir(dir).unwrap().count(), 2);
    assert_eq!(Cache::at(dir.join("absent")).clear().unwrap(), Removed::default());
}

#[test]
fn nvrtc_is_found_in_wheels_and_toolkits() {
    for (variable, value, inner) in [
        ("SITE", "site", "site/nvidia/cu13/lib"),
        ("VIRTUAL_ENV", "env", "env/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib"),
        ("PATH", "env/bin", "env/lib/python3/dist-packages/nvidia/cu13/lib"),
        ("HOME", "me", "me/.local/lib/python3.10/site-packages/nvidia/cu13/lib"),
        ("CONDA_PREFIX", "conda", "conda/lib"),
        ("CUDA_HOME", "cuda", "cuda/lib64"),
    ] {
        let (root, library) = install(inner, link);
        let report = run(bare("k").env(variable, root.path().join(value)));
        assert!(report.out.contains(&format!("nvrtc {}\n", library.display())), "{variable}: {}", report.out);
        assert_eq!(report.origins(), ["Compiled"]);
    }
}

#[test]
fn a_loaded_nvrtc_comes_first_and_a_named_one_beats_it() {
    let (root, library) = install("nvidia/cu13/lib", copy);
    let real = Nvrtc::get().unwrap().path().canonicalize().unwrap();
    let report = run(bare("k").env("LD_PRELOAD", &real).env("SITE", root.path()));
    assert!(report.out.contains(&format!("nvrtc {}\n", real.display())), "{}", report.out);
    let report = run(bare("k").env("LD_PRELOAD", &real).env("GROUPTILE_NVRTC", &library));
    assert!(report.out.contains(&format!("nvrtc {}\n", library.display())) && report.origins() == ["Compiled"]);
}

#[test]
fn a_named_nvrtc_beats_a_toolkit_on_the_loaders_path() {
    let dir = tempdir().unwrap();
    stand_in(dir.path(), 1);
    // The stand-in calls every kernel `k`, which the child would notice.
    run(job(dir.path(), "real").env("LD_LIBRARY_PATH", dir.path())).expect(&["Compiled"], None);
}

#[test]
fn nvrtc_is_not_taken_from_the_current_directory() {
    let (root, library) = install("nvidia/cu13/lib", copy);
    let inside = library.parent().unwrap();
    for (here, variable, value) in [
        (root.path(), "SITE", Path::new("")),
        (root.path(), "SITE", root.path()),
        (inside, "LD_LIBRARY_PATH", Path::new(":")),
    ] {
        let out = run(bare("").current_dir(here).env(variable, value)).out;
        assert!(!out.contains(root.path().to_str().unwrap()), "{out}");
        assert!(out.contains("\nnvrtc /") || out.contains("pip install nvidia-cuda-nvrtc"), "{out}");
    }
}

#[test]
fn a_named_nvrtc_that_is_unusable_has_no_fallback() {
    let (root, _) = install("lib", link);
    fs::write(root.path().join("text.so"), "not a library").unwrap();
    for name in ["absent.so", "text.so", "lib"] {
        let out = run(bare("k").env("CUDA_HOME", root.path()).env("GROUPTILE_NVRTC", root.path().join(name))).out;
        assert!(out.contains("Unavailable(\"GROUPTILE_NVRTC names") && out.contains("pip install"), "{out}");
    }
}
