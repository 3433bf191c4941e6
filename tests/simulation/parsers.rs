//! A short run of the fuzzer.

#[test]
fn parsers_survive_mutated_input() {
    for target in &lab::fuzz::TARGETS {
        let is_quick =
            ["packet", "port-spec", "capture", "control", "kernel-text"].contains(&target.name);
        let count = if is_quick { 100_000 } else { 2_000 };
        assert!(target.run(1, count) > count / 100, "{} accepts next to nothing", target.name);
    }
}
