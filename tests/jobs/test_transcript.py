from gaudi_spec.jobs.transcript import Transcript


def test_earliest_sequence_streams_and_the_others_wait_their_turn(capsys):
    transcript = Transcript(1, readable=True, live=True)
    for number, prompt in enumerate("ABC"):
        transcript.begin(number, prompt, prompt, chat=number == 1)
    transcript.add(2, "c", False)
    transcript.add(1, "b", True)
    transcript.add(0, "a", False)
    assert capsys.readouterr().out == "\nInput/outputs:\ninput 1: A\noutput 1.1: Aa"
    transcript.add(0, "\r", True)
    assert capsys.readouterr().out == "\\r\n\ninput 2: B\noutput 2.1: b\n\ninput 3: C\noutput 3.1: Cc"


def test_programs_get_one_line_a_text_even_when_it_is_unfinished(capsys):
    transcript = Transcript(1, readable=False, live=False)
    transcript.begin(0, "A", "<user>A", chat=True)
    transcript.add(0, "\nStats:", False)
    transcript.close()
    assert capsys.readouterr().out == "\nInput/outputs:\ninput 1: ('A',)\noutput 1.1: ('<user>A\\nStats:',)\n\n"
