use super::Transcript;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

pub fn write(it: &mut Transcript) {
    let (settings, is_server_first) = (frame(4, 0, 0, &[0, 3, 0, 0, 0, 100]), it.random.bool());
    is_server_first.then(|| it.server(&[&settings]));
    it.client(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &settings]);
    (!is_server_first).then(|| it.server(&[&settings]));
    it.client(&[&frame(4, 1, 0, &[])]);
    let head = |flags, stream| frame(HEADERS, END_HEADERS | flags, stream, b"\x88head");
    // It stays open beside all the others.
    let lasting = it.client(&[&head(END_STREAM, 1)]);
    it.server(&[&head(0, 1), &frame(DATA, 0, 1, b"event")]);
    // The first shows that answers have trailers.
    for (case, index) in [0].into_iter().chain(it.each_of(6)).zip(1..) {
        let (stream, data) = (2 * index + 1, it.decoy(&head(END_STREAM, 1)));
        let (ending, trailers) = (frame(DATA, END_STREAM, stream, &data), head(END_STREAM, stream));
        let begun = it.messages.len();
        let asked = match case {
            1 => {
                it.client(&[&frame(HEADERS, END_STREAM, stream, b"a"), &frame(9, 4, stream, &data)])
            }
            2 => {
                it.client(&[&head(0, stream), &frame(DATA, 0, stream, &data)]);
                it.server(&[&frame(8, 0, stream, &[0, 0, 1, 0])]);
                it.client(&[&ending])
            }
            _ => it.client(&[&head(0, stream), &ending]),
        };
        it.server(&[&frame(6, 0, 0, b"12345678"), &frame(DATA, 0, 1, &data)]);
        it.client(&[&frame(6, 1, 0, b"12345678"), &frame(8, 0, 0, &[0, 0, 1, 0])]);
        match case {
            1 => it.server(&[&head(0, stream), &ending]),
            3 => it.server(&[&frame(3, 0, stream, &[0, 0, 0, 7])]),
            4 => it.server(&[&trailers]),
            5 => {
                it.client(&[&frame(3, 0, stream, &[0, 0, 0, 8])]);
                it.server(&[&frame(DATA, 0, stream, &data)]);
                it.unfinished = Some(begun);
                continue;
            }
            _ => it.server(&[&head(0, stream), &frame(DATA, 0, stream, &data), &trailers]),
        };
        let request = it.end(asked);
        (request.begun, request.has_failed) = (begun, matches!(case, 3 | 4));
    }
    it.server(&[&head(END_STREAM, 1)]);
    it.end(lasting);
    it.requests.rotate_right(1);
}
