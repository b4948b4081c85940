//! The `grouptile` program.

fn main() -> std::process::ExitCode {
    grouptile::cli::main(std::env::args_os()).into()
}
