use super::Transcript;
use crate::conversation::record;

pub fn write(it: &mut Transcript) {
    let change = record(20, 1);
    it.client(&[&record(22, 200)]);
    it.server(&[&record(22, 90), &change, &record(23, 150)]);
    if it.random.bool() {
        it.client(&[&record(22, 37), &change, &record(22, 40)]);
        it.server(&[&record(22, 100), &change, &record(22, 40)]);
    } else {
        it.client(&[&change, &record(23, 53)]);
        it.server(&[&record(23, 250), &record(23, 250)]);
    }
    for case in it.each_of(6) {
        let [request, answer] = [(); 2].map(|()| record(23, it.random.u16(60..200)));
        let asked = it.client(&[&request, if case == 0 { &request } else { &[] }]);
        (case == 1).then(|| it.server(&[&record(23, 4096 + 17)]));
        it.server(&[&answer]);
        it.end(asked);
    }
    it.client(&[&record(23, 19)]);
}
