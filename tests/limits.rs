//! Past a limit comes a quick refusal, and below it time grows in step with the program.

mod support;

use std::fs;
use std::process::Command;
use std::time::Duration;

use grouptile::{Epilogue, Plan};
use support::{finish, outline};
use tempfile::tempdir;

fn repeated(count: usize, part: impl Fn(usize) -> String) -> String {
    (0..count).map(part).collect()
}

fn with_body(body: &str) -> String {
    format!("epilogue f(acc[row, col]) {{\n{body}\n}}\n")
}

fn with_value(value: &str) -> String {
    with_body(&format!("out h[row, col] = {value}"))
}

/// `f{depth}` expands to about `6 << depth` operations.
fn doubling(depth: usize) -> String {
    "fn f0(x) = x\n".to_owned() + &repeated(depth, |i| format!("fn f{}(x) = f{i}(x) + f{i}(x + 1)\n", i + 1))
}

/// Runs a command on the text with 1 GiB of address space and 20 s of processor time, enough for a debug build.
fn capped(arguments: &str, text: &str, status: i32) -> (String, String) {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("f.gt"), text).unwrap();
    let script = format!("ulimit -v 1048576; ulimit -t 20; exec \"$0\" {arguments}");
    finish(Command::new("/bin/sh").args(["-c", &script, env!("CARGO_BIN_EXE_grouptile")]).current_dir(&dir), status)
}

#[test]
fn past_a_limit_comes_a_short_refusal() {
    let chain = "fn f0(x) = x\n".to_owned() + &repeated(100, |i| format!("fn f{}(x) = f{i}(x)\n", i + 1));
    let (inputs, uses) = (repeated(64, |i| format!(", a{i}")), repeated(64, |i| format!(" + a{i}")));
    let epilogues = repeated(2000, |i| format!("epilogue e{i}(a[row, col]) {{ out h[row, col] = f12(a) }}\n"));
    for (text, expected) in [
        (" ".repeat((1 << 20) + 1), "longer than the limit of 1048576 bytes"),
        (with_value(&"(".repeat(500_000)), "brackets nest more than 64 deep"),
        (with_value(&"a".repeat(500_000)), "longer than the limit of 256 characters"),
        (doubling(60) + &with_value("f60(acc)"), "limit of 200000 operations"),
        (doubling(12) + &epilogues, "limit of 200000 operations"),
        (with_value(&("gelu_tanh(acc) + ".repeat(20_000) + "1")), "limit of 200000 operations"),
        (chain + &with_value("f100(acc)"), "calls nest more than 64 deep"),
        ("fn a(x) = b(x) + b(x)\nfn b(x) = a(x) + a(x)\n".to_owned() + &with_value("a(acc)"), "calls itself"),
        (format!("epilogue f(acc[row, col]{inputs}) {{ out h[row, col] = acc{uses} }}"), "65 inputs; the limit is 64"),
        (with_body(&repeated(65, |i| format!("out h{i}[row, col] = acc\n"))), "65 outputs; the limit is 64"),
    ] {
        let message = capped("check f.gt", &text, 1).1;
        assert!(message.contains(expected) && message.len() < 4000, "{expected}: {message:.2000}");
    }
    assert!(capped("check /dev/zero", "", 1).1.contains("longer than the limit"));
}

#[test]
fn very_many_mistakes_and_very_long_lines_give_a_short_report() {
    let schedules = |i| format!("epilogue e{i}(a[row, col]) {{ out h[row, col] = a }}\nschedule g{i} {{}}\n");
    for text in [
        with_body(&"let\n".repeat(30_000)),
        with_body(&repeated(15_000, |i| format!("let a{i} = b{i}\n"))),
        with_body(&repeated(15_000, |i| format!("let a{i} = b{i}; "))),
        repeated(10_000, |i| format!("fn a{i}(x) = b{i}(x)\nfn c{i}(\n")),
        repeated(5000, schedules),
    ] {
        let message = capped("check f.gt", &text, 1).1;
        assert!(message.ends_with(" more errors\n") && message.len() < 20_000, "{message:.2000}");
    }
}

#[test]
fn long_chains_take_no_stack() {
    let nots = format!("where({}acc, acc, 1)", "not ".repeat(50_001));
    for value in ["-".repeat(50_001) + "acc", "acc + ".repeat(10_000) + "1", "acc ** ".repeat(2000) + "1", nots] {
        capped("emit f.gt --kernel dact --arch sm_90a", &with_value(&value), 0);
    }
}

#[test]
fn where_sees_through_any_number_of_nots_at_once() {
    let text = |nots: usize, uses| {
        let terms = repeated(uses, |i| format!(" + where(c, acc, {i})"));
        with_body(&format!("let c = {}acc\nout h[row, col] = acc{terms}", "not ".repeat(nots)))
    };
    let printed = |nots| Epilogue::parse(&text(nots, 1)).unwrap().to_string();
    assert!(printed(4) == printed(0) && printed(3) == printed(1) && printed(1).contains("where(acc, 0, acc)"));
    capped("check f.gt", &text(90_000, 20_000), 0);
}

/// The time that this thread has run, which other tests do not add to.
fn processor_time() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    now.try_into().unwrap()
}

/// The seconds that `check`, `grad` and `emit` take, the last for the backward.
fn seconds(text: &str) -> [f64; 3] {
    let start = processor_time();
    let forward = Epilogue::parse(text).unwrap();
    let checked = processor_time();
    let backward = forward.grad().unwrap();
    let derived = processor_time();
    Plan::new(&outline(&backward, 2, 64, 64)).unwrap().emit();
    [checked - start, derived - checked, processor_time() - derived].map(|time| time.as_secs_f64())
}

#[test]
fn time_grows_in_step_with_the_program() {
    type Line = fn(usize) -> String;
    let steps: [(&str, Line); 4] = [
        ("chain", |i| format!("silu(v{i}) * gain + acc")),
        ("branches", |i| format!("where(acc > {i}, v{i} * acc, gain)")),
        ("product", |i| format!("v{i} * acc * 1.01")),
        ("unnamed", |i| format!("v{i} + (acc + {i}) * (acc + {i})")),
    ];
    for (name, step) in steps {
        let [usual, tenfold, hundredfold] = [20, 200, 2000].map(|lines| {
            let body = repeated(lines, |i| format!("let v{} = {}\n", i + 1, step(i)));
            let text = format!(
                "epilogue f(acc[row, col], gain[col]) {{\nlet v0 = acc * gain\n{body}out h[row, col] = v{lines}\n}}"
            );
            let (first, second) = (seconds(&text), seconds(&text));
            [0, 1, 2].map(|stage| first[stage].min(second[stage]))
        });
        println!("{name}: {usual:.4?} s, {tenfold:.4?} s, {hundredfold:.4?} s");
        for stage in 0..3 {
            assert!(tenfold[stage] < 30.0 * usual[stage] && hundredfold[stage] < 30.0 * tenfold[stage], "{name}");
        }
    }
}

#[test]
fn a_heavy_epilogue_gets_a_smaller_tile() {
    let rows = |arch: &str, count, axes: &str| {
        let (inputs, terms) =
            (repeated(count, |i| format!(", a{i}{axes}")), repeated(count, |i| format!(" + tanh(a{i} * acc)")));
        let text = format!("epilogue f(acc[row, col]{inputs}) {{ out h[row, col] = acc{terms} }}");
        let block =
            capped(&format!("schedule f.gt --kernel dact --sizes 500 --sms 100 --device cpu --arch {arch}"), &text, 0)
                .0;
        block.split_whitespace().skip_while(|&word| word != "tile").nth(1).unwrap().parse::<u32>().unwrap()
    };
    for (arch, count, axes) in [
        ("sm_90a", 40, "[group, col]"),
        ("sm_90a", 40, "[row]"),
        ("sm_90a", 6, "[row, col]"),
        ("sm_86", 20, "[group, col]"),
    ] {
        assert!(rows(arch, count, axes) < rows(arch, 0, axes), "{arch}, {count} of {axes}");
    }
}
