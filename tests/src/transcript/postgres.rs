use super::Transcript;

/// One message for each letter.
fn messages(it: &mut Transcript, kinds: &str) -> Vec<u8> {
    let message = |kind: u8| {
        let (kind, body) = match kind {
            // ReadyForQuery, by its status.
            b'.' => (b'Z', b"I".into()),
            b',' => (b'Z', b"T".into()),
            b'!' => (b'Z', b"E".into()),
            b'S' | b'H' | b'X' | b'c' | b'1' | b'2' => (kind, Vec::new()),
            _ => (kind, [b"....", &it.decoy(b"Z\0\0\0\x05I")[..]].concat()),
        };
        [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat()
    };
    kinds.bytes().flat_map(message).collect()
}

/// Turns are parted by spaces, and the client has the first.
fn turns(it: &mut Transcript, script: &str) {
    for (index, kinds) in script.split(' ').enumerate().filter(|(_, it)| !it.is_empty()) {
        let bytes = messages(it, kinds);
        if index % 2 == 0 {
            it.client(&[&bytes])
        } else {
            it.server(&[&bytes])
        };
    }
}

pub fn write(it: &mut Transcript) {
    if it.random.bool() {
        it.client(&[b"\0\0\0\x08\x04\xd2\x16\x2f"]);
        it.server(&[b"N"]);
    }
    it.client(&[b"\0\0\0\x10\0\x03\0\0user\0a\0\0"]);
    turns(it, " R p RK.");
    let scripts = [
        "Q TDDC.",
        "Q C, Q TDC, Q E! Q C.",
        "PBDES 12TDC.",
        "PBESPBES 12DC.  12DC.",
        "PDH 1tT BES 2DC.",
        "Q G dd  dc C.",
        "PBES 12G ddcS C.",
        "Q G d E.",
        "Q Hdd  dcC.",
    ];
    for case in it.each_of(scripts.len() as u8) {
        let asked = it.messages.len();
        turns(it, scripts[usize::from(case)]);
        it.end(asked);
        turns(it, if case == 7 { "df" } else { " A" });
    }
    turns(it, "X");
}
