//! Files as people save them.

mod support;

use std::fs;

use support::{finish, grouptile, printed};
use tempfile::tempdir;

const PLAIN: &str = "\
fn soft(x, cap) = cap * tanh(x / cap)
epilogue f(acc[row, 2*col], bias[group, 2*col] = 0) {
    let gate, up = acc + bias
    out h[row, col] = soft(gate, 30) * up
}
schedule f { tile 64 x 128 }
";

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
}

#[test]
fn every_way_to_save_a_file_gives_the_same_kernel_and_key() {
    let (dir, windows) = (tempdir().unwrap(), PLAIN.replace('\n', "\r\n"));
    let commented = PLAIN.replace('\n', " # 門控, ворота, بوابة, “gate” ^ 😀 (\n");
    let forms = [
        ("mark.gt", format!("\u{feff}{PLAIN}").into_bytes()),
        ("crlf.gt", windows.clone().into()),
        ("cr.gt", commented.replace('\n', "\r").into()),
        ("little.gt", utf16(&windows, u16::to_le_bytes)),
        ("big.gt", utf16(&commented, u16::to_be_bytes)),
        ("tabs.gt", PLAIN.replace(' ', "\t").into()),
        ("unended.gt", PLAIN.trim_end().into()),
        ("commas.gt", PLAIN.replace(')', ",)").replace(']', ",]").into()),
        ("no-break.gt", PLAIN.replace(' ', "\u{a0}").into()),
        ("wide.gt", PLAIN.replace(' ', "\u{202f}\u{3000}").into()),
        ("broken-lines.gt", PLAIN.replace('(', "(\n\n").into()),
        ("門控 и ворота.gt", commented.into()),
    ];
    let path = |name: &str| dir.path().join(name).to_str().unwrap().to_owned();
    let key = |name: &str| {
        printed(&["compile", &path(name)]).lines().find(|line| line.starts_with("key")).unwrap().to_owned()
    };
    fs::write(path("plain.gt"), PLAIN).unwrap();
    let expected = (printed(&["emit", &path("plain.gt")]), key("plain.gt"));
    for (name, bytes) in forms {
        fs::write(path(name), bytes).unwrap();
        assert!((printed(&["emit", &path(name)]), key(name)) == expected, "{name}");
    }
}

#[test]
fn another_encoding_is_refused_with_the_fix() {
    let dir = tempdir().unwrap();
    for bytes in [[b"# caf\xe9\n", PLAIN.as_bytes()].concat(), utf16(PLAIN, u16::to_le_bytes)[2..].to_vec()] {
        fs::write(dir.path().join("f.gt"), bytes).unwrap();
        assert!(finish(grouptile(&["check", "f.gt"]).current_dir(&dir), 1).1.contains("save it as UTF-8"));
    }
}
