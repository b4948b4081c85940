//! Mistakes in `.gt` text, and the whole of what is said about them.

mod support;

use grouptile::{Epilogue, Error};
use proptest::prelude::*;
use support::programs::seeded;

fn message(text: &str) -> String {
    match Epilogue::parse_all(text, "f.gt") {
        Err(Error::Source(message)) => message,
        other => panic!("{text}\ngave {other:?}"),
    }
}

/// Each text must hold exactly one mistake: one that gives two messages has caused a second.
fn snapshot(name: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) {
    let messages: Vec<_> = texts.into_iter().map(|text| message(text.as_ref())).collect();
    let cascades: Vec<_> = messages.iter().filter(|message| message.matches("error: ").count() != 1).cloned().collect();
    assert!(cascades.is_empty(), "{}", cascades.join("\n\n=====\n\n"));
    support::snapshot("errors", name, &messages.join("\n\n"));
}

fn with_body(body: &str) -> String {
    format!("epilogue f(acc[row, col]) {{\n    {body}\n}}\n")
}

fn with_value(value: &str) -> String {
    with_body(&format!("out h[row, col] = {value}"))
}

#[test]
fn three_mistakes_are_three_messages() {
    let text = "\
epilogue swiglu(acc[row, 2*col], bias[group, 2*col] = 0, prob[rows] = 1) {
    let gate, up = acc + bias // halves
    out h[row, col] = prob * gate * sigmod(gate) * up
}";
    assert_eq!(message(text).matches("error: ").count(), 3);
    support::snapshot("errors", "three_mistakes", &message(text));
}

#[test]
fn habits_from_elsewhere() {
    let values = [
        "acc // 2",
        "acc /* twice */ * 2",
        "acc ^ 2",
        "acc > 0 && acc < 1",
        "acc < 0 || acc > 1",
        "!acc",
        "acc % 2",
        "acc if acc > 0 else 0",
        "acc > 0 ? acc : 0",
        "1 − acc",
        "2 × acc",
        "acc²",
        "acc ≤ 1",
        "acc ≥ 1",
        "acc ≠ 1",
        "“acc”",
        "torch.tanh(acc)",
        "acc.tanh()",
        "acc + \\\n        1",
        "\u{1b}[31macc",
    ];
    let others = [with_body("return acc"), "def twice(x): return 2 * x\n".to_owned() + &with_value("twice(acc)")];
    snapshot("slips", values.map(with_value).into_iter().chain(others));
}

#[test]
fn broken_syntax() {
    let values = [
        "relu(acc",
        "relu(acc))",
        "acc +",
        "2 acc",
        "2 (acc + 1)",
        "acc[row, col]",
        "where(acc = 0, 1, acc)",
        "acc\n    + 1",
        "()",
    ];
    let bodies = [
        "h[row, col] = acc",
        "r = relu(acc)\n    out h[row, col] = r",
        "lett r = relu(acc)\n    out h[row, col] = r",
        "let r = relu(acc) out h[row, col] = r",
        "let out = acc",
        "fn twice(x) = 2 * x\n    out h[row, col] = twice(acc)",
        "out h[row, col] acc",
    ];
    let files = [
        "epilogue f(acc[row, col]) {\n    out h[row, col] = acc\n",
        "epilogue f(acc[row, col]) {\n    out h[row, col] = acc\n}\n}\n",
        "epilogue f(acc[row, col] {\n    out h[row, col] = acc\n}\n",
        "epilogue f(acc[row, col] gain[col]) {\n    out h[row, col] = acc * gain\n}\n",
        "epilogue f(acc[row, col]):\n    out h[row, col] = acc\n",
        "epilog f(acc[row, col]) {\n    out h[row, col] = acc\n}\n",
        "out h[row, col] = acc\n",
        "# nothing yet\n",
    ];
    snapshot("syntax", values.map(with_value).into_iter().chain(bodies.map(with_body)).chain(files.map(String::from)));
}

#[test]
fn wrong_names() {
    let values = [
        "sigmod(acc)",
        "swish(acc)",
        "rand()",
        "randn()",
        "uniform(0, 2)",
        "mean(acc)",
        "normalize(acc)",
        "row_sun(acc)",
        "as_bf16(acc)",
        "hardtanh(acc)",
        "ac",
        "acc * gain",
        "relu",
        "relu(acc, 0)",
        "clamp(acc, 0)",
        "max(acc)",
    ];
    let files = [
        with_body("let r = acc\n    let r = acc\n    out h[row, col] = r"),
        "epilogue f(acc[row, col], bias[col]) { out h[row, col] = acc }".to_owned(),
        "epilogue f(acc[row, col], bias[col]) { out h[row, col] = acc + bais }".to_owned(),
        "fn scaled(x) = x * gain\n".to_owned() + &with_value("scaled(acc) + scaled(1)"),
        "fn again(x) = again(x)\n".to_owned() + &with_value("again(acc)"),
        "fn relu(x) = relu(x) ** 2\n".to_owned() + &with_value("relu(acc)"),
        "fn both(x, x) = x\n".to_owned() + &with_value("acc"),
        with_value("acc").repeat(2),
    ];
    snapshot("names", values.map(with_value).into_iter().chain(files));
}

#[test]
fn wrong_letter_case() {
    let values = [
        "Tanh(acc)",
        "Swish(acc)",
        "ACC",
        "PI * acc",
        "acc > 0 AND acc < 1",
        "NOT acc",
        "Not(acc)",
        "acc IF acc > 0 ELSE 0",
    ];
    let bodies = [
        "Let r = acc\n    out h[row, col] = r",
        "OUT h[row, col] = acc",
        "out h[Row, col] = acc",
        "out h[row, col]: F32 = acc",
        "out h[row, col]: bfloat16 = acc",
        "out m[row] = SUM(acc)",
    ];
    let after = [
        "Fn twice(x) = 2 * x",
        "Schedule f { mix on }",
        "schedule f.FC1 { mix on }",
        "schedule f { TILE 64 x 128 }",
        "schedule f { claim Dynamic }",
        "schedule f { stages AUTO }",
    ];
    let after = after.map(|item| with_value("acc") + item);
    snapshot("letter_case", values.map(with_value).into_iter().chain(bodies.map(with_body)).chain(after));
}

#[test]
fn wrong_axes() {
    let inputs = ["b[cols]", "b[col, row]", "b[row, group]", "b[3*col]", "b[col] = zero"];
    let inputs = inputs.map(|input| format!("epilogue f(acc[row, col], {input}) {{ out h[row, col] = acc + b }}"));
    let bodies = [
        "out h = acc",
        "out m[row] = acc",
        "out m[row] = sum(acc) / cols",
        "out m[row] = mean(acc)",
        "out m[row] = sum(acc)\n    out h[row, col] = acc / m",
        "out h[row, 2*col] = acc",
        "out h[row, col] = (acc, acc)",
        "out h[row, 2*col] = (acc, acc, acc)",
        "out h[row, 2*col] = ((acc, acc), acc)",
        "let gate, up = acc\n    out h[row, col] = gate * up",
        "out h[row, col]: f8 = acc",
        "let r = relu(acc)",
    ];
    let files = [
        "epilogue f(acc[row]) { out h[row, col] = acc }",
        "epilogue f(acc[row, col] = 0) { out h[row, col] = acc }",
        "epilogue f() { out h[row, col] = 1 }",
    ];
    snapshot("axes", inputs.into_iter().chain(bodies.map(with_body)).chain(files.map(String::from)));
}

#[test]
fn wrong_formats() {
    let bodies = [
        "out h[row, col]: fp8_128x128 = acc",
        "out h[row, col]: mxpf4 = acc",
        "out h[row, col]: NVFP4 = acc",
        "out h[row, col]: fp4 = acc",
        "out h[row, col]: int8 = acc",
        "out m[row]: mxfp8 = sum(acc)",
        "out h[row, col]: mxfp8 acc",
        "out h[row, col]: nvfp4() = acc",
        "out h[row, col]: nvfp4(0.5) = acc",
        "out h[row, col]: nvfp4(s) = acc",
        "let s = 2\n    out h[row, col]: fp8_tensor(s) = acc",
    ];
    let scales = [
        ("s", "mxfp4(s)"),
        ("s", "bf16(s)"),
        ("s", "nvfp4(2 * s)"),
        ("scale", "nvfp4(scael)"),
        ("s[group]", "nvfp4(s)"),
        ("s = 0", "fp8_tensor(s)"),
    ];
    let scales =
        scales.map(|(s, format)| format!("epilogue f(acc[row, col], {s}) {{ out h[row, col]: {format} = acc }}"));
    snapshot("formats", bodies.map(with_body).into_iter().chain(scales));
}

#[test]
fn wrong_schedules() {
    let lines = [
        "tiles 128 x 128",
        "tile 128",
        "tile 0 x 128",
        "tile 128 * 128",
        "tile = 128 x 128",
        "claim dinamic",
        "cluster 4",
        "order group, col",
        "order group, col, row, col",
        "order group, row, band 2, col",
        "order group, band, col, row",
        "reduce slots; reduce atomic",
    ];
    let blocks =
        ["schedule g { mix on }", "schedule f.fc3 { mix on }", "schedule f { mix on }\nschedule f { spare 2 }"];
    let blocks = lines.map(|line| format!("schedule f {{ {line} }}")).into_iter().chain(blocks.map(String::from));
    snapshot("schedules", blocks.map(|block| with_value("acc") + &block));
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn no_damage_causes_a_panic(edits in prop::collection::vec((0..400usize, 0..6usize, "[ -~\n\r\t×²é😀]{0,3}"), 1..5)) {
        let mut text: Vec<_> = include_str!("../examples/swiglu.gt").chars().collect();
        for (at, length, insert) in edits {
            let at = at.min(text.len());
            text.splice(at..text.len().min(at + length), insert.chars());
        }
        for epilogue in Epilogue::parse_all(&String::from_iter(text), "f.gt").unwrap_or_default() {
            Epilogue::parse(&epilogue.to_string()).unwrap();
        }
    }
}
