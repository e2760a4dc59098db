"""The ways in which a planted number or text could show among bytes."""

import struct


def forms_in(sent, number, text):
    forms = {form: struct.pack(form, number) for form in ("<d", ">d")}
    forms |= {"<f twice": 2 * struct.pack("<f", number), "digits": repr(number)[:9].encode(), "text": text.encode()}
    return [name for name, form in forms.items() if form in sent]
