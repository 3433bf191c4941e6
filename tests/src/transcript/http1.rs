use super::Transcript;

const GET: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const OK: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// The last headers, and a body that looks like more messages.
fn body(it: &mut Transcript) -> [Vec<u8>; 2] {
    let data = it.decoy(&[GET, OK, b"0\r\n\r\n"].concat());
    let others =
        format!("X-Content-Length: 7\r\nCookie: {}\r\n", "t".repeat(it.random.usize(..150)));
    if it.random.bool() {
        let names = ["Content-Length: ", "content-length:", "CONTENT-LENGTH:\t 000000"];
        let name = names[it.random.usize(..3)];
        return [format!("{others}{name}{}\r\nAge: 12\r\n\r\n", data.len()).into(), data];
    }
    let mut chunks = Vec::new();
    for chunk in data.chunks(it.random.usize(10..90)) {
        let extension = if it.random.bool() { ";a=1" } else { "" };
        chunks.extend(
            [format!("{:X}{extension}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat(),
        );
    }
    chunks.extend(if it.random.bool() { &b"0\r\n\r\n"[..] } else { b"0\r\nSum: 1\r\n\r\n" });
    [format!("Transfer-Encoding: chunked\r\n{others}\r\n").into(), chunks]
}

pub fn write(it: &mut Transcript) {
    for case in it.each_of(8) {
        let [head, content] = body(it);
        let begun = it.messages.len();
        let asked = match case {
            0 => it.client(&[b"POST / HTTP/1.1\r\n", &head, &content]),
            1 => {
                it.client(&[b"PUT / HTTP/1.1\r\nExpect: 100-continue\r\n", &head]);
                it.server(&[b"HTTP/1.1 100 Continue\r\n\r\n"]);
                it.client(&[&content])
            }
            2 => it.client(&[b"HEAD / HTTP/1.1\r\n\r\n"]),
            3 => it.client(&[GET, b"\r\n", GET]),
            _ => it.client(&[GET]),
        };
        let [head, content] = body(it);
        match case {
            2 => it.server(&[b"HTTP/1.1 200 OK\r\n", &head]),
            3 => {
                it.server(&[OK]);
                it.end(asked);
                it.server(&[OK])
            }
            4 => it.server(&[b"HTTP/1.1 304 Not Modified\r\n", &head]),
            5 => it.server(&[b"HTTP/1.1 503 Busy\r\n", &head, &content]),
            6 => {
                it.server(&[b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"]);
                it.server(&[b"HTTP/1.0 200 OK\r\n", &head]);
                it.server(&[&content])
            }
            _ => it.server(&[b"HTTP/1.1 200 OK\r\n", &head, &content]),
        };
        let request = it.end(asked);
        (request.begun, request.has_failed) = (begun, case == 5);
    }
    let asked = it.client(&[GET]);
    it.server(&[b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n"]);
    it.end(asked);
    it.server(&[b"\x89\x00"]);
    it.client(&[b"\x8a\x80mask"]);
}
