//! A short run of the fuzzer.

#[test]
fn parsers_survive_mutated_input() {
    for target in &lab::fuzz::TARGETS {
        let count =
            if ["config", "annotations", "requests", "routes", "quic"].contains(&target.name) {
                2_000
            } else {
                100_000
            };
        assert!(target.run(1, count) > count / 100, "{} accepts next to nothing", target.name);
    }
}
