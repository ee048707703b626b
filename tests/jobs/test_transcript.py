from gaudi_spec.jobs.transcript import Transcript


def test_earliest_sequence_streams_and_the_others_wait_their_turn(capsys):
    transcript = Transcript(readable=True, live=True)
    for index, prompt in enumerate("ABC"):
        transcript.begin((index, 0), prompt, prompt, chat=index == 1, last=True)
    transcript.grow((2, 0), "c")
    transcript.finish((1, 0), "b", "cut")
    transcript.grow((0, 0), "a")
    assert capsys.readouterr().out == "\nInput/outputs:\ninput 1: A\noutput 1.1: Aa"
    transcript.finish((0, 0), "a\r")
    transcript.grow((2, 0), "cd")
    assert capsys.readouterr().out == "\\r\n\ninput 2: B\noutput 2.1: b\n[cut]\n\ninput 3: C\noutput 3.1: Ccd"


def test_programs_get_one_line_a_text_even_when_it_is_unfinished(capsys):
    transcript = Transcript(readable=False, live=False)
    transcript.begin((0, 0), "A", "<user>A", chat=True, last=True)
    transcript.grow((0, 0), "\nStats:")
    transcript.close()
    assert capsys.readouterr().out == "\nInput/outputs:\ninput 1: ('A',)\noutput 1.1: ('<user>A\\nStats:',)\n\n"
