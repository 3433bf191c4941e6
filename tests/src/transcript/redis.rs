use super::Transcript;

fn command(words: &[&[u8]]) -> Vec<u8> {
    let strings = words.iter().flat_map(|word| string(word));
    format!("*{}\r\n", words.len()).bytes().chain(strings).collect()
}

fn string(text: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", text.len()).as_bytes(), text, b"\r\n"].concat()
}

pub fn write(it: &mut Transcript) {
    let get = command(&[b"GET", b"exec"]);
    for case in it.each_of(7) {
        let value = it.decoy(b"*1\r\n$4\r\nPING\r\n+OK\r\n");
        let (set, multi, exec) =
            (command(&[b"set", b"k", &value]), command(&[b"MULTI"]), command(&[b"exec"]));
        let turns: &[[&[&[u8]]; 2]] = match case {
            0 => &[[&[&get], &[&string(&value)]]],
            1 => {
                &[[&[&set, &get, &get], &[b"+OK\r\n"]], [&[], &[b"$-1\r\n-ERR no such thing\r\n"]]]
            }
            2 => &[
                [&[&multi], &[b"+OK\r\n"]],
                [&[&set], &[b"+QUEUED\r\n"]],
                [&[&exec], &[b"*1\r\n+OK\r\n"]],
            ],
            3 => &[[&[&multi, &set, &exec], &[b"+OK\r\n+QUEUED\r\n*1\r\n+OK\r\n"]]],
            4 => &[[&[&get], &[b"*3\r\n*0\r\n*2\r\n:1\r\n$0\r\n\r\n*-1\r\n"]]],
            5 => &[
                [&[&get], &[b">2\r\n+a\r\n_\r\n"]],
                [&[], &[b"|1\r\n+a\r\n#t\r\n%1\r\n,1.5\r\n~1\r\n(7\r\n"]],
            ],
            _ => &[[&[&command(&[b"BLPOP", b"k", b"0"])], &[b"*-1\r\n"]]],
        };
        let asked = it.messages.len();
        for [question, answer] in turns {
            (!question.is_empty()).then(|| it.client(question));
            it.server(answer);
        }
        it.end(asked);
    }
    it.unfinished = Some(it.client(&[&command(&[b"SUBSCRIBE", b"news"])]));
    it.server(&[b"*3\r\n+subscribe\r\n+news\r\n:1\r\n"]);
    it.client(&[&command(&[b"PING"])]);
    it.server(&[b"*2\r\n+pong\r\n+\r\n"]);
}
