use super::Transcript;

const IN_TRANSACTION: u8 = 1;
const MORE_RESULTS: u8 = 8;
const COLUMN: &[u8] = b"\x03def\0\0\0\x01a\0\x0c\x3f\0\x01\0\0\0\x08\x81\0\0\0\0";
const ERROR: &[u8] = b"\xff\x28\x04#42000wrong";

/// Numbered from `first`. An empty payload is left out.
fn packets(first: u8, payloads: &[&[u8]]) -> Vec<u8> {
    let packet = |(payload, number): (&&[u8], u8)| {
        [&(payload.len() as u32).to_le_bytes()[..3], &[number], *payload].concat()
    };
    payloads.iter().filter(|it| !it.is_empty()).zip(first..=u8::MAX).flat_map(packet).collect()
}

fn ok(status: u8) -> Vec<u8> {
    vec![0, 0xfc, 1, 1, 7, status | 2, 0, 0, 0]
}

pub fn write(it: &mut Transcript) {
    let has_eof = it.random.bool();
    let eof = |status: u8| if has_eof { vec![0xfe, 0, 0, status, 0] } else { Vec::new() };
    let end = |status: u8| if has_eof { eof(status) } else { vec![0xfe, 0, 0, status, 0, 0, 0] };
    let ask = |it: &mut Transcript, command: &[u8]| it.client(&[&packets(0, &[command])]);
    let answer = |it: &mut Transcript, payloads: &[&[u8]]| _ = it.server(&[&packets(1, payloads)]);
    it.server(&[&packets(0, &[b"\x0a10.11.6-MariaDB\0 and so on"])]);
    it.client(&[&packets(1, &[b"\x8d\xa2\x0a\0 and so on"])]);
    it.server(&[&packets(2, &[b"\xfemysql_native_password\0"])]);
    it.client(&[&packets(3, &[b"scrambled"])]);
    it.server(&[&packets(4, &[&ok(0)])]);
    for case in it.each_of(9) {
        let row = [&[0][..], &it.decoy(&packets(1, &[&ok(0)]))].concat();
        // Its header is one that a record of TLS could have.
        let long = [b"\x03", &vec![b' '; it.random.usize(787..=790)][..]].concat();
        let asked = match case {
            0 => ask(it, &long),
            1 => ask(it, b"\x16SELECT ?"),
            2 => {
                ask(it, b"\x18\x01\0\0\0\0\0data");
                ask(it, b"\x17\x01\0\0\0")
            }
            3 => ask(it, b"\x09"),
            _ => ask(it, b"\x03SELECT 1"),
        };
        match case {
            1 => answer(it, &[b"\0\x01\0\0\0\x01\0\x01\0\0\0\0", COLUMN, &eof(0), COLUMN, &eof(0)]),
            3 => answer(it, &[b"Uptime: 7"]),
            4 => answer(it, &[b"\x01", COLUMN, &eof(0), &row, &end(MORE_RESULTS), &ok(0)]),
            5 => {
                answer(it, &[b"\xff\xff\xff\x01\x01\x01\0\0\0\0", b"\x01", COLUMN, &eof(0), ERROR])
            }
            6 => {
                answer(it, &[b"\xfbfile"]);
                it.client(&[&packets(255, &[&row]), &packets(0, &[&row]), &[0, 0, 0, 1]]);
                answer(it, &[&ok(0)]);
            }
            7 => {
                answer(it, &[&ok(IN_TRANSACTION)]);
                for reply in [&ok(IN_TRANSACTION)[..], ERROR, &ok(0)] {
                    ask(it, b"\x03UPDATE");
                    answer(it, &[reply]);
                }
            }
            _ => answer(it, &[b"\x02", COLUMN, COLUMN, &eof(0), &row, &row, &end(0)]),
        }
        it.end(asked);
        (case == 2).then(|| ask(it, b"\x19\x01\0\0\0"));
    }
    ask(it, b"\x01");
}
