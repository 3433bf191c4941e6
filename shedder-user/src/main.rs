fn main() -> std::process::ExitCode {
    shedder::cli::main()
}
